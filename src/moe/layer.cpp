#include "moeq/layer.hpp"

#include <cmath>

#include "cpu/batch.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moeq/linear.hpp"
#include "support/stopwatch.hpp"

namespace moeq {
namespace {

/// Of a LayerWeights or a SharedExpert.
void check_matrices(const auto& weights, const ExpertsConfig& config) {
    if (weights.gate) checked_shape("gate", *weights.gate);
    check_experts(weights.gate ? &weights.gate->shape : nullptr, checked_shape("up", weights.up),
                  checked_shape("down", weights.down), config);
}

int64_t bytes_of_matrices(const auto& weights) {
    return (weights.gate ? weights.gate->packed_bytes() : 0) + weights.up.packed_bytes() + weights.down.packed_bytes();
}

void check_against_up(const char* name, const Weights& weights, const Shape& wanted) {
    require(checked_shape(name, weights) == wanted, name, " has shape ", weights.shape, ", and must have ", wanted,
            " to match up");
}

struct Builder {
    const Options& options;
    const PackOptions& packing;

    Operand load(const Weights& source) const {
        if (options.repack) return source.pack(options.context, packing);
        return source;
    }
    /// A rounded logit can change which experts a token gets, so these products are always in f32.
    Linear logits(const Weights& source) const {
        Options exact = options;
        exact.precision = Precision::f32;
        return Linear(load(source), exact);
    }
    Experts experts(const auto& weights, const ExpertsConfig& config) const {
        const auto gate = weights.gate ? std::optional(load(*weights.gate)) : std::nullopt;
        const Operand up = load(weights.up);
        return {gate, up, load(weights.down), config, options};
    }
};

template <class T>
Matrix carve_matrix(Carver& carver, int64_t rows, int64_t cols) {
    return {carver.take<T>(rows * cols), rows, cols};
}

float* floats_of(const Matrix& matrix) { return static_cast<float*>(matrix.data); }

}  // namespace

void LayerWeights::validate() const {
    check_matrices(*this, experts);
    const auto [count, inner, hidden] = up.shape;
    check_against_up("router", router, {1, count, hidden});
    check_routing(routing, count);
    require(router_bias.empty() || std::ssize(router_bias) == count, "router_bias has ", router_bias.size(),
            " values, and there are ", count, " experts");
    if (token_experts.rows != 0) {
        check_integers("token_experts", token_experts, kAny, routing.top_k);
        check_ids(token_experts, count, "token_experts");
    }
    if (!shared) return;
    check_against_up("the shared expert's up", shared->up, {1, shared->up.shape.rows, hidden});
    check_matrices(*shared, {shared->activation});
    if (shared->output_gate) check_against_up("output_gate", *shared->output_gate, {1, 1, hidden});
}

int64_t LayerWeights::packed_bytes() const {
    return router.packed_bytes() + bytes_of_matrices(*this) + (shared ? bytes_of_matrices(*shared) : 0);
}

struct Layer::State {
    Context context;
    Router router;
    Linear logits;
    std::vector<float> logit_bias;
    std::vector<int32_t> token_experts;
    Experts experts;
    std::optional<Experts> shared;
    std::optional<Linear> shared_gate;

    State(const LayerWeights& weights, const Builder& build)
        : context(build.options.context),
          router(weights.routing, build.options),
          logits(build.logits(weights.router)),
          logit_bias(weights.router_bias.begin(), weights.router_bias.end()),
          token_experts(weights.token_experts.rows * top_k()),
          experts(build.experts(weights, weights.experts)) {
        for (int64_t i = 0; i < std::ssize(token_experts); ++i) {
            token_experts[i] = static_cast<int32_t>(integer_at(weights.token_experts, i / top_k(), i % top_k()));
        }
        if (!weights.shared) return;
        shared = build.experts(*weights.shared, {weights.shared->activation});
        if (weights.shared->output_gate) shared_gate = build.logits(*weights.shared->output_gate);
    }

    int64_t top_k() const { return router.config().top_k; }
    int64_t vocabulary() const { return std::ssize(token_experts) / top_k(); }
    int64_t chunk_tokens(int64_t tokens) const {
        return cpu::chunk_tokens(tokens,
                                 4 * (experts.num_experts() + 2 * top_k() + (shared ? 2 * experts.hidden_size() : 0)));
    }

    /// `token_ids` is null if the caller gave none.
    void check_inputs(const ConstMatrix& x, const ConstMatrix* token_ids, const CallOptions& call) const {
        check_call(call);
        check_floats("x", x, kAny, experts.hidden_size());
        if (token_ids != nullptr) check_integers("token_ids", *token_ids, x.rows, 1);
        if (vocabulary() == 0) return;
        if (token_ids == nullptr)
            fail(Status::invalid_argument, "this layer picks experts by token id, and needs token_ids");
        for (int64_t t = 0; t < x.rows; ++t) {
            const int64_t id = integer_at(*token_ids, t, 0);
            require(id >= 0 && id < vocabulary(), "token_ids[", t, "] is ", id, ", and must be from 0 to ",
                    vocabulary() - 1);
        }
    }

    /// Routes the tokens of x, whose ids start at row `first`, and writes as many rows of the others.
    void route(const ConstMatrix& x, const ConstMatrix* token_ids, int64_t first, Matrix scores, Matrix ids,
               Matrix weights, const CallOptions& call) const {
        Stopwatch watch(call.times);
        scores.rows = ids.rows = weights.rows = x.rows;
        logits(x, scores);
        for (int64_t t = 0; t < x.rows; ++t) {
            for (size_t e = 0; e < logit_bias.size(); ++e) floats_of(scores)[t * scores.cols + e] += logit_bias[e];
            if (vocabulary() == 0) continue;
            const int32_t* mine = &token_experts[integer_at(*token_ids, first + t, 0) * top_k()];
            for (int64_t k = 0; k < top_k(); ++k) set_integer(ids, t, k, mine[k]);
        }
        vocabulary() == 0 ? router(scores, ids, weights) : router.weigh(scores, ids, weights);
        watch.lap(&StageTimes::route);
    }

    /// `ids` and `weights` are room for a number for each token.
    void run_shared(const ConstMatrix& x, int32_t* ids, float* weights, const Matrix& y,
                    const CallOptions& call) const {
        std::fill_n(ids, x.rows, 0);
        if (shared_gate) (*shared_gate)(x, {weights, x.rows, 1});
        for (float& weight : std::span(weights, x.rows)) weight = shared_gate ? 1 / (1 + std::exp(-weight)) : 1;
        if (shared) (*shared)(x, {ids, x.rows, 1}, {weights, x.rows, 1}, y.slice(0, x.rows), call);
    }

    void run(const ConstMatrix& x, const ConstMatrix* token_ids, const Matrix& y, const CallOptions& call) const {
        check_inputs(x, token_ids, call);
        check_floats("out", y, x.rows, experts.hidden_size());
        check_overlap("out", y, "x", x);
        if (token_ids != nullptr) check_overlap("out", y, "token_ids", *token_ids);

        const int64_t chunk = chunk_tokens(x.rows);
        Matrix scores, ids, weights, from_shared;
        const ScratchPool::Lease lease(context.state().routing, [&](Carver& carver) {
            scores = carve_matrix<float>(carver, chunk, experts.num_experts());
            ids = carve_matrix<int32_t>(carver, chunk, top_k());
            weights = carve_matrix<float>(carver, chunk, top_k());
            if (shared) from_shared = carve_matrix<float>(carver, chunk, y.cols);
        });
        for (int64_t first = 0; first < x.rows; first += chunk) {
            const ConstMatrix part = x.slice(first, std::min(chunk, x.rows - first));
            if (shared) run_shared(part, static_cast<int32_t*>(ids.data), floats_of(weights), from_shared, call);
            route(part, token_ids, first, scores, ids, weights, call);
            experts.add_to(floats_of(from_shared), part, ids.slice(0, part.rows), weights.slice(0, part.rows),
                           y.slice(first, part.rows), call);
        }
    }

    void route_all(const ConstMatrix& x, const ConstMatrix* token_ids, const Matrix& ids, const Matrix& weights,
                   const CallOptions& call) const {
        check_inputs(x, token_ids, call);
        check_integers("ids", ids, x.rows, top_k());
        check_floats("weights", weights, x.rows, top_k());
        for (const ConstMatrix* input : {&x, token_ids}) {
            if (input == nullptr) continue;
            check_overlap("ids", ids, input == &x ? "x" : "token_ids", *input);
            check_overlap("weights", weights, input == &x ? "x" : "token_ids", *input);
        }
        check_apart("ids and weights", ids, weights);

        const int64_t chunk = chunk_tokens(x.rows);
        Matrix scores;
        const ScratchPool::Lease lease(context.state().routing, [&](Carver& carver) {
            scores = carve_matrix<float>(carver, chunk, experts.num_experts());
        });
        for (int64_t first = 0; first < x.rows; first += chunk) {
            const int64_t count = std::min(chunk, x.rows - first);
            route(x.slice(first, count), token_ids, first, scores, ids.slice(first, count), weights.slice(first, count),
                  call);
        }
    }
};

Layer::Layer(const LayerWeights& weights, const Options& options, const PackOptions& packing) {
    weights.validate();
    check_options(options);
    state_ = std::make_shared<const State>(weights, Builder{options, packing});
}

void Layer::operator()(ConstMatrix x, Matrix y, const CallOptions& call) const { state_->run(x, nullptr, y, call); }

void Layer::operator()(ConstMatrix x, ConstMatrix token_ids, Matrix y, const CallOptions& call) const {
    state_->run(x, &token_ids, y, call);
}

void Layer::route(ConstMatrix x, Matrix ids, Matrix weights, const CallOptions& call) const {
    state_->route_all(x, nullptr, ids, weights, call);
}

void Layer::route(ConstMatrix x, ConstMatrix token_ids, Matrix ids, Matrix weights, const CallOptions& call) const {
    state_->route_all(x, &token_ids, ids, weights, call);
}

const Router& Layer::router() const { return state_->router; }

const Experts& Layer::experts() const { return state_->experts; }

int64_t Layer::vocabulary() const { return state_->vocabulary(); }

std::string Layer::explain(int64_t tokens) const {
    const int64_t chunk = state_->chunk_tokens(std::clamp<int64_t>(tokens, 0, INT32_MAX));
    std::string text = concat("router: ", state_->logits.explain(chunk), "\n",
                              experts().explain(ceil_div(chunk * state_->top_k(), experts().num_experts())));
    const std::optional<Experts>& shared = state_->shared;
    std::istringstream lines(shared ? shared->explain(chunk) : "");
    for (std::string line; std::getline(lines, line);) text += "\nshared " + line;
    return text;
}

}  // namespace moeq
