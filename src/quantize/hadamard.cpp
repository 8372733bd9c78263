#include "quantize/hadamard.hpp"

#include <cmath>

namespace moeq {
namespace {

/// Sums and differences of values that are `distance` apart.
void butterflies(std::span<float> values, int64_t distance) {
    for (int64_t first = 0; first < std::ssize(values); first += 2 * distance) {
        float* __restrict low = &values[first];
        float* __restrict high = low + distance;
        for (int64_t i = 0; i < distance; ++i) {
            const float sum = low[i] + high[i];
            high[i] = low[i] - high[i];
            low[i] = sum;
        }
    }
}

/// The first two rounds, whose runs are too short for vectors of their own.
void butterflies_in_fours(std::span<float> values) {
    for (float* v = values.data(); v != values.data() + values.size(); v += 4) {
        const float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
        v[0] = a + c;
        v[1] = b + d;
        v[2] = a - c;
        v[3] = b - d;
    }
}

}  // namespace

void rotate_by_hadamard(std::span<float> values, int64_t block) {
    if (block <= 1) return;
    // Before the sums, which could otherwise overflow where the result does not.
    const float factor = 1 / std::sqrt(static_cast<float>(block));
    for (float& value : values) value *= factor;
    if (block >= 4) butterflies_in_fours(values);
    for (int64_t distance = block >= 4 ? 4 : 1; distance < block; distance *= 2) butterflies(values, distance);
}

}  // namespace moeq
