#include "moeq/layer.hpp"

#include "cpu/batch.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moeq/linear.hpp"
#include "support/stopwatch.hpp"

namespace moeq {
namespace {

Operand load_operand(const char* name, const Weights& source, const Options& options, const PackOptions& packing) {
    checked_shape(name, source);
    if (options.repack) return source.pack(options.context, packing);
    return source;
}

/// A rounded logit can change which experts a token gets, so the router's product is always in f32.
Linear make_logits(const LayerWeights& weights, Options options, const PackOptions& packing) {
    const Shape shape = checked_shape("router", weights.router);
    const Shape wanted{1, weights.up.shape.experts, weights.up.shape.cols};
    require(shape == wanted, "router has shape ", shape, ", and must have ", wanted, " to match up");
    check_options(options);
    options.precision = Precision::f32;
    return Linear(load_operand("router", weights.router, options, packing), options);
}

Experts make_experts(const LayerWeights& weights, const Options& options, const PackOptions& packing) {
    const auto operand = [&](const char* name, const Weights& w) { return load_operand(name, w, options, packing); };
    const auto gate = weights.gate ? std::optional(operand("gate", *weights.gate)) : std::nullopt;
    const Operand up = operand("up", weights.up);
    return {gate, up, operand("down", weights.down), weights.experts, options};
}

}  // namespace

int64_t LayerWeights::packed_bytes() const {
    return router.packed_bytes() + (gate ? gate->packed_bytes() : 0) + up.packed_bytes() + down.packed_bytes();
}

struct Layer::State {
    Context context;
    Router router;
    Linear logits;
    Experts experts;

    int64_t top_k() const { return router.config().top_k; }
    int64_t chunk_tokens(int64_t tokens) const {
        return cpu::chunk_tokens(tokens, 4 * (experts.num_experts() + 2 * top_k()));
    }
    Matrix carve_logits(Carver& carver, int64_t tokens) const {
        return {carver.take<float>(tokens * experts.num_experts()), tokens, experts.num_experts()};
    }

    /// Routes the tokens of x, and writes as many rows of the others.
    void route(const ConstMatrix& x, const Matrix& scratch, const Matrix& ids, const Matrix& weights,
               const CallOptions& call) const {
        Stopwatch watch(call.times);
        logits(x, scratch.slice(0, x.rows));
        router(scratch.slice(0, x.rows), ids.slice(0, x.rows), weights.slice(0, x.rows));
        watch.lap(&StageTimes::route);
    }
};

Layer::Layer(const LayerWeights& weights, const Options& options, const PackOptions& packing)
    : state_(new State{options.context, Router(weights.routing, options), make_logits(weights, options, packing),
                       make_experts(weights, options, packing)}) {}

void Layer::operator()(ConstMatrix x, Matrix y, const CallOptions& call) const {
    check_call(call);
    check_floats("x", x, kAny, experts().hidden_size());
    check_floats("out", y, x.rows, experts().hidden_size());
    check_overlap("out", y, "x", x);

    const int64_t chunk = state_->chunk_tokens(x.rows);
    const int64_t top_k = state_->top_k();
    Matrix logits;
    Matrix ids;
    Matrix weights;
    const ScratchPool::Lease lease(state_->context.state().routing, [&](Carver& carver) {
        logits = state_->carve_logits(carver, chunk);
        ids = {carver.take<int32_t>(chunk * top_k), chunk, top_k};
        weights = {carver.take<float>(chunk * top_k), chunk, top_k};
    });
    for (int64_t first = 0; first < x.rows; first += chunk) {
        const int64_t count = std::min(chunk, x.rows - first);
        state_->route(x.slice(first, count), logits, ids, weights, call);
        experts()(x.slice(first, count), ids.slice(0, count), weights.slice(0, count), y.slice(first, count), call);
    }
}

void Layer::operator()(ConstMatrix x, ConstMatrix token_ids, Matrix y, const CallOptions& call) const {
    check_integers("token_ids", token_ids, x.rows, 1);
    (*this)(x, y, call);
}

void Layer::route(ConstMatrix x, Matrix ids, Matrix weights, const CallOptions& call) const {
    check_call(call);
    check_floats("x", x, kAny, experts().hidden_size());
    check_integers("ids", ids, x.rows, state_->top_k());
    check_floats("weights", weights, x.rows, state_->top_k());
    check_overlap("ids", ids, "x", x);
    check_overlap("weights", weights, "x", x);
    check_apart("ids and weights", ids, weights);

    const int64_t chunk = state_->chunk_tokens(x.rows);
    Matrix logits;
    const ScratchPool::Lease lease(state_->context.state().routing,
                                   [&](Carver& carver) { logits = state_->carve_logits(carver, chunk); });
    for (int64_t first = 0; first < x.rows; first += chunk) {
        const int64_t count = std::min(chunk, x.rows - first);
        state_->route(x.slice(first, count), logits, ids.slice(first, count), weights.slice(first, count), call);
    }
}

void Layer::route(ConstMatrix x, ConstMatrix token_ids, Matrix ids, Matrix weights, const CallOptions& call) const {
    check_integers("token_ids", token_ids, x.rows, 1);
    route(x, ids, weights, call);
}

const Router& Layer::router() const { return state_->router; }

const Experts& Layer::experts() const { return state_->experts; }

std::string Layer::explain(int64_t tokens) const {
    const int64_t chunk = state_->chunk_tokens(std::clamp<int64_t>(tokens, 0, INT32_MAX));
    return concat("router: ", state_->logits.explain(chunk), "\n",
                  experts().explain(ceil_div(chunk * state_->top_k(), experts().num_experts())));
}

}  // namespace moeq
