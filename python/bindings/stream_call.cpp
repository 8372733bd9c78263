// A call of Experts that a CUDA stream starts and waits for, through two host functions. They need no GIL, which the
// thread that feeds the stream may be holding, and they read the buffers and the mask anew at each replay of a graph.

#include <algorithm>
#include <cstring>
#include <mutex>

#include "bindings.hpp"

namespace moeq::python {
namespace {

void fill_with_nan(const Matrix& y, int64_t tokens) { std::memset(y.data, 0xFF, tokens * y.cols * size_of(y.dtype)); }

class StreamCall {
  public:
    /// The arrays are x, ids (int64), weights (f32), y and the deferred experts' y.
    StreamCall(Experts experts, std::vector<Output> arrays, Flat<const uint8_t> mask, int64_t deferred_slots)
        : experts_(std::move(experts)),
          arrays_(std::move(arrays)),
          mask_(std::move(mask)),
          x_(to_matrix(arrays_.at(0))),
          ids_(to_matrix(arrays_.at(1))),
          weights_(to_matrix(arrays_.at(2))),
          y_(to_matrix(arrays_.at(3))),
          deferred_y_(to_matrix(arrays_.at(4))),
          deferred_slots_(std::min(deferred_slots, ids_.cols)),
          tickets_(x_.rows + 1, this) {}

    /// A host function has one argument, and nothing says when a graph is done with it. So the argument is a place in
    /// an array that lasts, whose index is the number of tokens.
    uintptr_t ticket(size_t tokens) const { return reinterpret_cast<uintptr_t>(&tickets_.at(tokens)); }

    template <void (StreamCall::*Step)(int64_t)>
    static void host_function(void* argument) noexcept {
        const auto* ticket = static_cast<StreamCall* const*>(argument);
        StreamCall& call = **ticket;
        const int64_t tokens = ticket - call.tickets_.data();
        try {
            (call.*Step)(tokens);
        } catch (...) {
            // The stream goes on, so it gets NaN, and the next call from Python gets the error.
            fill_with_nan(call.y_, tokens);
            const std::lock_guard lock(call.mutex_);
            call.error_ = std::current_exception();
        }
    }

    void start(int64_t tokens) {
        now_.reset();
        if (const auto earlier = std::exchange(deferred_, {})) earlier->wait();
        if (deferred_slots_ > 0) fill_with_nan(deferred_y_, tokens);  // in case they fail
        const Experts experts = locked(experts_);
        const std::span ids(static_cast<int64_t*>(ids_.data), tokens * ids_.cols);
        for (int64_t& id : ids) id = id < 0 || id >= experts.num_experts() ? -1 : id;
        if (deferred_slots_ > 0) split_off_deferred(ids, experts.num_experts());
        const auto submit = [&](ConstMatrix chosen, const Matrix& y) {
            return experts.submit(x_.slice(0, tokens), chosen, weights_.slice(0, tokens), y.slice(0, tokens),
                                  {.mask = to_span(mask_)});
        };
        now_ = submit(ids_.slice(0, tokens), y_);
        if (deferred_slots_ > 0) deferred_ = submit({deferred_ids_.data(), tokens, ids_.cols}, deferred_y_);
    }

    /// The context runs calls in order, so an earlier layer's deferred experts are then done too.
    void finish(int64_t /*tokens*/) {
        if (now_) now_->wait();
    }

    void check() {
        const std::lock_guard lock(mutex_);
        if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    }

    void set_experts(const Experts& experts) {
        const std::lock_guard lock(mutex_);
        experts_ = experts;
    }

  private:
    Experts locked(const Experts& experts) {
        const std::lock_guard lock(mutex_);
        return experts;
    }

    /// An expert that is among any token's heaviest runs now for all tokens, since its weights are read anyway.
    void split_off_deferred(std::span<int64_t> ids, int64_t experts) {
        const int64_t slots = ids_.cols;
        const auto* weights = static_cast<const float*>(weights_.data);
        std::vector<bool> urgent(experts);
        for (int64_t first = 0; first < std::ssize(ids); first += slots) {
            for (int64_t own = first; own < first + slots; ++own) {
                int64_t ahead = 0;
                for (int64_t other = first; other < first + slots; ++other)
                    ahead += weights[other] > weights[own] || (weights[other] == weights[own] && other < own) ? 1 : 0;
                if (ids[own] >= 0 && ahead < slots - deferred_slots_) urgent[ids[own]] = true;
            }
        }
        deferred_ids_.assign(ids.size(), -1);
        for (size_t i = 0; i < ids.size(); ++i) {
            if (ids[i] >= 0 && !urgent[ids[i]]) std::swap(ids[i], deferred_ids_[i]);
        }
    }

    std::mutex mutex_;  // for these two
    Experts experts_;
    std::exception_ptr error_;

    std::vector<Output> arrays_;
    Flat<const uint8_t> mask_;
    Matrix x_, ids_, weights_, y_, deferred_y_;
    int64_t deferred_slots_;
    std::vector<int64_t> deferred_ids_;
    std::vector<StreamCall*> tickets_;
    // Last, so that they are waited for before what they read is freed.
    std::optional<Pending> now_, deferred_;
};

}  // namespace

void bind_stream_call(nb::module_& module) {
    nb::class_<StreamCall> type(module, "StreamCall");
    type.def(nb::init<Experts, std::vector<Output>, Flat<const uint8_t>, int64_t>())
        .def("ticket", &StreamCall::ticket)
        .def("check", &StreamCall::check)
        .def("set_experts", &StreamCall::set_experts);
    type.attr("start") = reinterpret_cast<uintptr_t>(&StreamCall::host_function<&StreamCall::start>);
    type.attr("finish") = reinterpret_cast<uintptr_t>(&StreamCall::host_function<&StreamCall::finish>);
}

}  // namespace moeq::python
