#pragma once

// The inputs of a parallel region, in the forms that its kernels read.

#include <cstring>
#include <functional>
#include <numeric>

#include "cpu/batch.hpp"
#include "quantize/activations.hpp"
#include "quantize/hadamard.hpp"

namespace moeq::cpu {

/// A matrix of tokens, converted once to each arithmetic that will read it. If weights scale or rotate their
/// inputs, and not all alike, each reader converts a run for itself, from a copy in f32.
class PreparedTokens {
    struct Form;

  public:
    /// The rows of x share the slots equally.
    PreparedTokens(const ConstMatrix& x, int64_t slots) : x_(x), slots_(slots) {}

    void want(const Projection& reader) {
        const Bank& bank = reader.bank();
        if (first_ == nullptr) first_ = &bank;
        if (bank.changes_inputs()) copy_stride_ = prepared_stride(kFloat, x_.cols);
        by_run_ |= !bank.shares_input_scales || !change_alike(bank, *first_);
        to_f32_ = reader.path().arithmetics[kFloat];
        for (const Method* method : {&reader.method(1), &reader.method(slots_)}) {
            Form& form = forms_[method->arithmetic];
            form.kernels = method->rows;
            form.stride = prepared_stride(method->arithmetic, x_.cols);
            form.stacked |= method->stacked;
            if (method->arithmetic == kFloat) rounding_ = reader.rounding();
        }
    }
    int64_t bytes_per_token() const {
        return std::accumulate(forms_, forms_ + kArithmetics, copy_stride_,
                               [](int64_t sum, const Form& form) { return sum + form.stride; });
    }
    bool converts_by_run() const { return by_run_; }
    void carve(Carver& carver, int readers, int64_t longest_run) {
        copies_ = carver.take<uint8_t>(x_.rows * copy_stride_);
        scaled_ = carver.take<uint8_t>(readers * copy_stride_);
        for (Form& form : forms_) {
            form.rows = carver.take<uint8_t>(x_.rows * form.stride);
            form.stack_bytes = form.stacked ? longest_run * form.stride + kStackOvershoot : 0;
            form.stacks = carver.take<uint8_t>(readers * form.stack_bytes);
            form.own_bytes = by_run_ ? longest_run * form.stride : 0;
            form.own_rows = carver.take<uint8_t>(readers * form.own_bytes);
        }
    }

    void prepare(int64_t row) const {
        const void* token = x_.at(row);
        DType dtype = x_.dtype;
        if (copy_stride_ != 0) {
            auto* copy = reinterpret_cast<float*>(copies_ + row * copy_stride_);
            to_f32_->prepare(token, dtype, x_.cols, copy);
            if (!by_run_) change(*first_, 0, copy, copy);
            token = copy;
            dtype = DType::f32;
        }
        for (const Form& form : forms_) {
            if (form.stride != 0) convert(form, token, dtype, form.rows + row * form.stride);
        }
    }

    /// A worker's view of the tokens of a run, which lasts for as long as its tasks stay with that run.
    class Reader {
      public:
        Reader(const PreparedTokens& tokens, const Assignment& assignment, int number)
            : tokens_(tokens), assignment_(assignment), number_(number) {}

        const void* const* gather(const Projection& projection, const Run& run) {
            const Method& method = projection.method(run.count);
            const Bank* changer = tokens_.by_run_ && projection.bank().changes_inputs() ? &projection.bank() : nullptr;
            Held& held = held_[method.arithmetic];
            if (held.run == &run && held.stacked == method.stacked && held.changer == changer) return held.tokens;
            held.run = &run;
            held.stacked = method.stacked;
            held.changer = changer;
            const Form& form = tokens_.forms_[method.arithmetic];
            const auto slots_per_row = static_cast<int32_t>(tokens_.slots_ / tokens_.x_.rows);
            for (int i = 0; i < run.count; ++i) {
                const int64_t row = assignment_.slot(run.first_row + i) / slots_per_row;
                held.tokens[i] =
                    changer == nullptr ? form.rows + row * form.stride : own_row(form, row, *changer, run.expert, i);
            }
            if (method.stacked) {
                uint8_t* out = form.stacks + number_ * form.stack_bytes;
                (method.arithmetic == kInt8 ? stack<kInt8> : stack<kBf16>)(held.tokens, run.count, tokens_.x_.cols,
                                                                           out);
                held.tokens[0] = out;
            }
            return held.tokens;
        }

      private:
        const uint8_t* own_row(const Form& form, int64_t row, const Bank& changer, int64_t expert, int place) const {
            const auto* values = reinterpret_cast<const float*>(tokens_.copies_ + row * tokens_.copy_stride_);
            auto* scaled = reinterpret_cast<float*>(tokens_.scaled_ + number_ * tokens_.copy_stride_);
            change(changer, expert, values, scaled);
            uint8_t* out = form.own_rows + number_ * form.own_bytes + place * form.stride;
            tokens_.convert(form, scaled, DType::f32, out);
            return out;
        }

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
            const Bank* changer = nullptr;
            const void* tokens[kLongestRun];
        };

        const PreparedTokens& tokens_;
        const Assignment& assignment_;
        int number_;
        Held held_[kArithmetics];
    };

  private:
    struct Form {
        const ArithmeticKernels* kernels = nullptr;
        int64_t stride = 0;  ///< 0 if nothing reads this arithmetic.
        uint8_t* rows = nullptr;
        bool stacked = false;
        int64_t stack_bytes = 0;  ///< For each reader, like `own_bytes`.
        uint8_t* stacks = nullptr;
        int64_t own_bytes = 0;
        uint8_t* own_rows = nullptr;
    };

    static bool change_alike(const Bank& a, const Bank& b) {
        const float *of_a = a.input_scales_of(0), *of_b = b.input_scales_of(0);
        if (a.hadamard_block != b.hadamard_block) return false;
        return of_a == of_b || (of_a != nullptr && of_b != nullptr && std::memcmp(of_a, of_b, 4 * a.shape.cols) == 0);
    }
    static void change(const Bank& bank, int64_t expert, const float* values, float* out) {
        const int64_t cols = bank.shape.cols;
        if (const float* scales = bank.input_scales_of(expert)) {
            std::transform(values, values + cols, scales, out, std::multiplies());
        } else if (values != out) {
            std::copy_n(values, cols, out);
        }
        rotate_by_hadamard({out, out + cols}, bank.hadamard_block);
    }

    void convert(const Form& form, const void* token, DType dtype, uint8_t* out) const {
        form.kernels->prepare(token, dtype, x_.cols, out);
        if (&form == &forms_[kFloat] && rounding_ != Precision::f32)
            round_activations(rounding_, reinterpret_cast<float*>(out), x_.cols);
    }

    ConstMatrix x_;
    int64_t slots_;
    Precision rounding_ = Precision::f32;
    Form forms_[kArithmetics];
    const ArithmeticKernels* to_f32_ = nullptr;
    const Bank* first_ = nullptr;
    bool by_run_ = false;
    int64_t copy_stride_ = 0;  ///< 0 if no weights change their inputs.
    uint8_t* copies_ = nullptr;
    uint8_t* scaled_ = nullptr;  ///< A token for each reader.
};

}  // namespace moeq::cpu
