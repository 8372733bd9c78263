#include "validation/synthetic.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>

#include "formats/side_scales.hpp"

namespace moeq::validation {
namespace {

constexpr int64_t kPoolBytes = 32 << 10;

/// About that of a format's codes, before its side scales.
float rms_under_scales(Format format) {
    return std::ldexp(0.25F, static_cast<int>(8 * format.block_bytes() / format.block_cols()));
}

bool plausible(std::span<const float> values, float rms) {
    float sum = 0;
    float squares = 0;
    for (const float value : values) {
        sum += value / rms;
        squares += value / rms * value / rms;
    }
    const auto count = static_cast<float>(values.size());
    if (values.size() == 1) return squares > 1.0F / 16 && squares < 4;
    return squares > count / 4 && squares < count * 2 && std::abs(sum) < count / 2;
}

/// Draws random bytes and keeps the blocks that decode to plausible weights, which needs no knowledge of the format.
/// Few blocks pass, so each draw starts from the last that did, and flips a quarter of its bits.
std::vector<std::byte> draw_pool(Format format, float rms) {
    Rng rng(format.info().index());
    std::vector<std::byte> pool;
    std::vector<uint64_t> block(ceil_div(format.block_bytes(), 8));
    std::vector<uint64_t> kept(block.size());
    std::vector<float> values(format.block_cols());
    while (std::ssize(pool) < kPoolBytes) {
        for (size_t i = 0; i < block.size(); ++i) {
            const uint64_t flips = rng();
            block[i] = pool.empty() ? flips : kept[i] ^ (flips & rng());
        }
        format.info().decode_row(reinterpret_cast<const uint8_t*>(block.data()), std::ssize(values), values.data());
        const auto bytes = std::as_bytes(std::span(block)).first(format.block_bytes());
        if (!plausible(values, rms)) continue;
        pool.insert(pool.end(), bytes.begin(), bytes.end());
        kept = block;
    }
    return pool;
}

const std::vector<std::byte>& block_pool(Format format, float rms) {
    static std::mutex mutex;
    static std::map<std::pair<int, int>, std::vector<std::byte>> pools;
    const auto octave = static_cast<int>(std::lround(std::log2(rms)));
    const std::lock_guard lock(mutex);
    std::vector<std::byte>& pool = pools[{format.info().index(), octave}];
    if (pool.empty()) pool = draw_pool(format, std::ldexp(1.0F, octave));
    return pool;
}

}  // namespace

std::vector<float> gaussian(int64_t count, Rng& rng) {
    std::normal_distribution<float> normal;
    std::vector<float> values(count);
    for (float& value : values) value = normal(rng);
    return values;
}

std::vector<int32_t> random_token_ids(int64_t count, int64_t vocabulary, Rng& rng) {
    std::vector<int32_t> ids(count);
    for (int32_t& id : ids) id = static_cast<int32_t>(rng() % std::max<int64_t>(vocabulary, 1));
    return ids;
}

Weights random_weights(Format format, const Shape& shape, Rng& rng) {
    struct Storage {
        std::vector<std::byte> data;
        std::vector<uint8_t> scales;
        std::vector<float> expert_scales;
    };
    const auto storage = std::make_shared<Storage>();
    const float rms = 1 / std::sqrt(static_cast<float>(shape.cols));
    const std::vector<std::byte>& pool = block_pool(format, format.has_block_scales() ? rms_under_scales(format) : rms);

    // Pieces of the pool from random places, some hundreds of bytes at a time.
    const int64_t total = shape.experts * shape.rows * format.row_bytes(shape.cols);
    const int64_t piece = round_up(int64_t{250}, format.block_bytes());
    const uint64_t places = (pool.size() - piece) / format.block_bytes();
    storage->data.reserve(total);
    for (int64_t done = 0; done < total; done += piece) {
        const auto from = pool.begin() + static_cast<int64_t>(rng() % places) * format.block_bytes();
        storage->data.insert(storage->data.end(), from, from + std::min(piece, total - done));
    }

    Weights weights{.format = format, .shape = shape, .data = storage->data, .owner = storage};
    if (format.has_block_scales()) {
        const Shape grid = scale_shape(weights);
        const ScaleType type = format.info().side_scales.type;
        std::uniform_real_distribution<float> spread(0.5F, 1.5F);
        float middle = rms / rms_under_scales(format);
        if (type == ScaleType::e4m3) {
            for (int64_t e = 0; e < shape.experts; ++e) storage->expert_scales.push_back(middle * spread(rng));
            middle = 1;
        }
        storage->scales.resize(grid.experts * grid.rows * grid.cols * size_of(type));
        for (size_t at = 0; at < storage->scales.size(); at += size_of(type)) {
            store_scale(&storage->scales[at], type, middle * spread(rng));
        }
        weights.scales = {type, std::as_bytes(std::span(storage->scales))};
        weights.expert_scales = storage->expert_scales;
    }
    return weights;
}

void random_routing(std::span<int32_t> ids, int top_k, int experts, double skew, Rng& rng) {
    std::vector<double> popularity(experts);
    for (int rank = 0; rank < experts; ++rank) popularity[rank] = std::pow(rank + 1, -skew);
    std::shuffle(popularity.begin(), popularity.end(), rng);
    std::discrete_distribution<int32_t> draw(popularity.begin(), popularity.end());
    for (auto token = ids.begin(); token != ids.end(); token += top_k) {
        for (auto slot = token; slot != token + top_k;) {
            *slot = draw(rng);
            if (std::find(token, slot, *slot) == slot) ++slot;
        }
    }
}

}  // namespace moeq::validation
