#include "moe/token_steps.hpp"

#include <algorithm>
#include <cmath>

#include "formats/elements.hpp"

namespace moeq {
namespace {

constexpr int64_t kTokensPerTask = 16;

float* row_of(const Matrix& matrix, int64_t token) { return static_cast<float*>(matrix.at(token)); }

/// `chosen` has the experts up to this one, best first.
float mixer_weight(std::span<const float> logits, std::span<const int64_t> chosen, float jitter) {
    const float own = logits[chosen.back()];
    float sum = 1;
    for (int64_t expert = 0; expert < std::ssize(logits); ++expert) {
        const float other = logits[expert];
        const bool is_far = (own - other) / std::max(std::abs(other), own) > 2 * jitter;
        if (!is_far && std::ranges::count(chosen, expert) == 0) sum += std::exp(other - own);
    }
    return 1 / sum;
}

}  // namespace

void Normalizer::normalize(const ConstMatrix& x, const Matrix& out) const {
    device_.split(x.rows, kTokensPerTask, [&](int64_t first, int64_t end) {
        for (int64_t token = first; token < end; ++token) {
            float* values = row_of(out, token);
            for (int64_t col = 0; col < x.cols; ++col) values[col] = float_at(x, token, col);
            double squares = 0;
#pragma omp simd reduction(+ : squares)
            for (int64_t col = 0; col < x.cols; ++col) squares += double{values[col]} * values[col];
            const auto factor = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(x.cols) + epsilon_));
            for (float& value : std::span(values, x.cols)) value *= factor;
        }
    });
}

void Normalizer::apply_weights(const Matrix& tokens) const {
    device_.split(tokens.rows, kTokensPerTask, [&](int64_t first, int64_t end) {
        for (int64_t token = first; token < end; ++token) {
            float* values = row_of(tokens, token);
            std::transform(weights_.begin(), weights_.end(), values, values, std::multiplies());
        }
    });
}

void Reweigher::operator()(const ConstMatrix& logits, const ConstMatrix& ids, const Matrix& weights) const {
    int64_t chosen[kMaxTopK];
    for (int64_t token = 0; token < ids.rows; ++token) {
        const std::span own(static_cast<const float*>(logits.at(token)), logits.cols);
        for (int64_t slot = 0; slot < ids.cols; ++slot) {
            chosen[slot] = integer_at(ids, token, slot);
            if (chosen[slot] < 0) continue;
            const float weight =
                jitter_ ? mixer_weight(own, {chosen, chosen + slot + 1}, *jitter_) : float_at(weights, token, slot);
            set_float(weights, token, slot, scales_.empty() ? weight : weight * scales_[chosen[slot]]);
        }
    }
}

}  // namespace moeq
