#include "helpers.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>

#include "support/arithmetic.hpp"
#include "support/errors.hpp"

namespace moeq::test {

std::string describe(const Options& options) {
    return concat("precision ", static_cast<int>(options.precision), ", kernel ", static_cast<int>(options.kernel),
                  ", repack ", options.repack, ", threads ", options.context.threads());
}

std::vector<uint32_t> bits_of(std::span<const float> values) {
    std::vector<uint32_t> bits;
    for (const float value : values) bits.push_back(std::bit_cast<uint32_t>(value));
    return bits;
}

Floats run(const Linear& linear, const Floats& x) {
    const Shape shape = linear.shape();
    Floats y = nans(std::ssize(x) / shape.cols * shape.rows);
    linear(rows_of(x, shape.cols), rows_of(y, shape.rows));
    return y;
}

Floats run(const Experts& experts, const Floats& x, const Ids& ids, const Floats& weights) {
    const int64_t hidden = experts.hidden_size();
    const int64_t slots = std::ssize(ids) / (std::ssize(x) / hidden);
    Floats y = nans(std::ssize(x));
    experts(rows_of(x, hidden), rows_of(ids, slots), rows_of(weights, slots), rows_of(y, hidden));
    return y;
}

double error_rounded_alike(const Weights& weights, const Options& options, const Floats& x) {
    const Linear linear(weights, options);
    const auto rounding = validation::rounding_in(linear.explain(std::ssize(x) / weights.shape.cols));
    return relative_l2(run(linear, x), validation::reference_product(weights, 0, doubles(x), rounding));
}

Weights repeated(Format format, const Shape& shape, const std::vector<uint8_t>& pattern) {
    auto bytes = std::make_shared<std::vector<std::byte>>(shape.experts * shape.rows * format.row_bytes(shape.cols));
    for (size_t i = 0; i < bytes->size(); ++i) (*bytes)[i] = std::byte{pattern[i % pattern.size()]};
    return {.format = format, .shape = shape, .data = *bytes, .owner = bytes};
}

Weights f32_weights(const Shape& shape, const Floats& values) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    return repeated("f32", shape, {bytes, bytes + 4 * values.size()});
}

Problem::Problem(Format gate, Format up, Format down, const Shape& shape, int64_t tokens, int top_k, Rng& rng)
    : layer{.router = random_weights("f32", {1, shape.experts, shape.cols}, rng),
            .routing = {.top_k = top_k},
            .gate = random_weights(gate, shape, rng),
            .up = random_weights(up, shape, rng),
            .down = random_weights(down, {shape.experts, shape.cols, shape.rows}, rng)},
      x(gaussian(tokens * shape.cols, rng)),
      ids(tokens * top_k),
      weights(ids.size()) {
    validation::random_routing(ids, top_k, static_cast<int>(shape.experts), 1, rng);
    for (float& weight : weights) weight = std::uniform_real_distribution<float>(0.25F, 1)(rng);
}

Guarded::Guarded(std::span<const std::byte> bytes) {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const size_t usable = round_up(bytes.size(), page);
    void* base = mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(base != MAP_FAILED && mprotect(base, usable, PROT_READ | PROT_WRITE) == 0, "cannot map a guard page");
    mapping_.reset(base, [size = usable + page](void* address) { munmap(address, size); });
    bytes_ = std::span(static_cast<std::byte*>(base), usable).last(bytes.size());
    std::memcpy(bytes_.data(), bytes.data(), bytes.size());
}

Weights Guarded::copy_of(Weights weights) {
    const auto guard = [&](std::span<const std::byte>& bytes) {
        const auto kept = std::make_shared<std::pair<Guarded, std::shared_ptr<const void>>>(bytes, weights.owner);
        bytes = kept->first.bytes();
        weights.owner = kept;
    };
    guard(weights.data);
    if (!weights.scales.data.empty()) guard(weights.scales.data);
    return weights;
}

}  // namespace moeq::test
