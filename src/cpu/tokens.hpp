#pragma once

// The inputs of a parallel region, in the forms that its kernels read.

#include <cstring>
#include <numeric>

#include "cpu/batch.hpp"
#include "quantize/activations.hpp"

namespace moeq::cpu {

/// A matrix of tokens, converted once to each arithmetic that will read it.
class PreparedTokens {
  public:
    /// The rows of x share the slots equally.
    PreparedTokens(const ConstMatrix& x, int64_t slots) : x_(x), slots_(slots) {}

    void want(const Projection& reader) {
        for (const Method* method : {&reader.method(1), &reader.method(slots_)}) {
            Form& form = forms_[method->arithmetic];
            form.kernels = method->rows;
            form.stride = prepared_stride(method->arithmetic, x_.cols);
            form.stacked |= method->stacked;
            if (method->arithmetic == kFloat) rounding_ = reader.rounding();
        }
    }
    int64_t bytes_per_token() const {
        return std::accumulate(forms_, forms_ + kArithmetics, int64_t{0},
                               [](int64_t sum, const Form& form) { return sum + form.stride; });
    }
    void carve(Carver& carver, int workers, int64_t longest_run) {
        for (Form& form : forms_) {
            form.rows = carver.take<uint8_t>(x_.rows * form.stride);
            form.stack_bytes = form.stacked ? longest_run * form.stride + kStackOvershoot : 0;
            form.stacks = carver.take<uint8_t>(workers * form.stack_bytes);
        }
    }

    void prepare(int64_t row) const {
        for (const Form& form : forms_) {
            if (form.stride != 0) form.kernels->prepare(x_.at(row), x_.dtype, x_.cols, form.rows + row * form.stride);
        }
        if (const Form& floats = forms_[kFloat]; rounding_ != Precision::f32) {
            round_activations(rounding_, reinterpret_cast<float*>(floats.rows + row * floats.stride), x_.cols);
        }
    }

    /// A worker's view of the tokens of a run, which lasts for as long as its tasks stay with that run.
    class Reader {
      public:
        Reader(const PreparedTokens& tokens, const Assignment& assignment, int worker)
            : tokens_(tokens), assignment_(assignment), worker_(worker) {}

        const void* const* gather(const Method& method, const Run& run) {
            Held& held = held_[method.arithmetic];
            if (held.run == &run && held.stacked == method.stacked) return held.tokens;
            held.run = &run;
            held.stacked = method.stacked;
            const Form& form = tokens_.forms_[method.arithmetic];
            const auto slots_per_row = static_cast<int32_t>(tokens_.slots_ / tokens_.x_.rows);
            for (int i = 0; i < run.count; ++i) {
                held.tokens[i] = form.rows + assignment_.slot(run.first_row + i) / slots_per_row * form.stride;
            }
            if (method.stacked) {
                uint8_t* out = form.stacks + worker_ * form.stack_bytes;
                (method.arithmetic == kInt8 ? stack<kInt8> : stack<kBf16>)(held.tokens, run.count, tokens_.x_.cols,
                                                                           out);
                held.tokens[0] = out;
            }
            return held.tokens;
        }

      private:
        template <Arithmetic A>
        static void stack(const void* const* tokens, int count, int64_t cols, uint8_t* out) {
            for (int64_t at = 0; at < ceil_div(cols, kStepCols) * kStepBytes[A]; at += kStepBytes[A]) {
                for (int i = 0; i < count; ++i, out += kStepBytes[A]) {
                    std::memcpy(out, static_cast<const uint8_t*>(tokens[i]) + at, kStepBytes[A]);
                }
            }
        }

        struct Held {
            const Run* run = nullptr;
            bool stacked = false;
            const void* tokens[kLongestRun];
        };

        const PreparedTokens& tokens_;
        const Assignment& assignment_;
        int worker_;
        Held held_[kArithmetics];
    };

  private:
    struct Form {
        const ArithmeticKernels* kernels = nullptr;
        int64_t stride = 0;  ///< 0 if nothing reads this arithmetic.
        uint8_t* rows = nullptr;
        bool stacked = false;
        int64_t stack_bytes = 0;  ///< For each worker.
        uint8_t* stacks = nullptr;
    };

    ConstMatrix x_;
    int64_t slots_;
    Precision rounding_ = Precision::f32;
    Form forms_[kArithmetics];
};

}  // namespace moeq::cpu
