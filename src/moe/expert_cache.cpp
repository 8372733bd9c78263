#include "moeq/expert_cache.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numbers>
#include <random>

#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "stream/cache.hpp"
#include "support/lasting.hpp"
#include "support/names.hpp"
#include "support/stopwatch.hpp"

namespace moeq {

ExpertCache::ExpertCache(std::optional<int64_t> budget) : cache_(std::make_shared<stream::Cache>(budget)) {
    if (budget) return;
    static auto& of_the_process = lasting(std::weak_ptr<stream::Cache>());
    const auto lock = ForkSafeMutex<ExpertCache>::lock();
    if (auto living = of_the_process.lock()) cache_ = std::move(living);
    of_the_process = cache_;
}

std::vector<PackedWeights> ExpertCache::stream(int layer, std::span<const Weights> matrices,
                                               std::span<const FileMapping> files, const Context& context) const {
    if (context.state().multiplier)
        fail(Status::unsupported, "only the CPU streams experts, and not ", context.device());
    require(layer >= 0 && layer < 1 << 30, "layer is ", layer);
    for (const Weights& matrix : matrices) matrix.validate();
    if (matrices.empty()) return {};

    std::vector<std::shared_ptr<const stream::DiskFile>> opened(files.size());
    const auto find = [&](std::span<const std::byte> bytes) -> stream::Extent {
        for (size_t i = 0; i < files.size(); ++i) {
            const size_t at =
                reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(files[i].bytes.data());
            if (at >= files[i].bytes.size() || bytes.size() > files[i].bytes.size() - at) continue;
            if (!opened[i]) opened[i] = cache_->open(files[i].path);
            const stream::Extent extent{opened[i], files[i].offset + static_cast<int64_t>(at), std::ssize(bytes)};
            if (extent.offset < 0 || extent.offset + extent.bytes > extent.file->version().size)
                fail(Status::bad_file, printable(files[i].path.native()), ": is cut short");
            return extent;
        }
        return {};
    };
    const auto stock =
        std::make_shared<stream::Stock>(cache_, layer, stream::Shelf(matrices, find, context.state().cpu));
    std::vector<PackedWeights> streamed;
    for (size_t i = 0; i < matrices.size(); ++i) {
        const auto bank = std::make_shared<Bank>(stock->shelf.bank(i));
        bank->stock = stock;
        streamed.emplace_back(bank);
    }
    return streamed;
}

CacheStats ExpertCache::stats() const { return cache_->stats(); }

std::optional<int64_t> ram_budget_setting() {
    const char* text = std::getenv("MOEQ_RAM_BUDGET");
    if (text == nullptr || trimmed(text).empty()) return {};
    try {
        return parse_bytes(text);
    } catch (const Error& error) {
        fail(Status::invalid_argument, "MOEQ_RAM_BUDGET: ", error.what());
    }
}

bool is_too_large_to_pack(int64_t bytes, int64_t spare) { return bytes > spare / 10 * 9; }

// The rest is for scratch, a growing attention cache, the files that the host maps, and other programs.
int64_t default_ram_budget(int64_t spare) { return std::max<int64_t>(spare, 0) / 5 * 4; }

double measure_disk_rate(const std::filesystem::path& file) {
    using stream::kSector, stream::Reader;
    constexpr std::chrono::milliseconds kWhile(100);
    constexpr int kInFlight = 2 * Reader::kThreads;
    const stream::DiskFile disk(file);
    const int64_t size = std::max<int64_t>(disk.version().size, 1),
                  piece = std::min(Reader::kPieceBytes, round_up(size, kSector));
    const Pages memory(kInFlight * piece, "measuring the disk");
    std::fill_n(memory.data(), memory.size(), 0);
    std::atomic<int64_t> bytes = 0;
    stream::Ticket tickets[kInFlight];
    Reader reader(bytes);
    std::mt19937_64 random(std::random_device{}());
    const Clock::time_point start = Clock::now();
    for (int64_t turn = 0; turn <= kInFlight || Clock::now() - start < kWhile; ++turn) {
        reader.wait(tickets[turn % kInFlight]);
        const auto offset = static_cast<int64_t>(random() % ceil_div(size, piece)) * piece;
        reader.start(disk, offset, piece, memory.data() + turn % kInFlight * piece, tickets[turn % kInFlight]);
    }
    return static_cast<double>(bytes) / std::chrono::duration<double>(Clock::now() - start).count();
}

// A token takes the experts with the highest scores, and the cache holds those that are liked most. Both are normal,
// and this one correlation fits three trained models at every budget.
double expected_miss_rate(double held, double used) {
    constexpr double kCorrelation = 0.7, kFar = 8;
    constexpr int kSteps = 1000;
    const auto above = [](double value) { return std::erfc(value / std::numbers::sqrt2) / 2; };
    const auto least_in_top = [&](double part) {
        double value = 0;
        for (int halving = 1; halving < 40; ++halving)
            value += std::ldexp(above(value) > part ? kFar : -kFar, -halving);
        return value;
    };
    const double least_score = least_in_top(used), step = (least_in_top(held) + kFar) / kSteps;
    double missed = 0;
    for (int i = 0; i < kSteps && held < 1; ++i) {
        const double liking = -kFar + (i + 0.5) * step, experts = above(liking - step / 2) - above(liking + step / 2);
        missed += experts * above((least_score - kCorrelation * liking) / std::sqrt(1 - kCorrelation * kCorrelation));
    }
    return std::min(missed / used, 1.0);
}

}  // namespace moeq
