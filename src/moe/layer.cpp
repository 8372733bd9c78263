#include "moeq/layer.hpp"

#include <cmath>

#include "cpu/batch.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moe/staging.hpp"
#include "moe/token_steps.hpp"
#include "moe/waves.hpp"
#include "moeq/linear.hpp"
#include "support/chunks.hpp"
#include "support/stopwatch.hpp"

namespace moeq {
namespace {

/// Of a LayerWeights or a SharedExpert.
void check_matrices(const auto& weights, const ExpertsConfig& config) {
    if (weights.gate) checked_shape("gate", *weights.gate);
    check_experts(weights.gate ? &weights.gate->shape : nullptr, checked_shape("up", weights.up),
                  checked_shape("down", weights.down), config);
}

int64_t bytes_of_layer(const LayerWeights& layer, auto bytes) {
    const auto of_matrices = [&](const auto& weights) {
        return (weights.gate ? bytes(*weights.gate) : 0) + bytes(weights.up) + bytes(weights.down);
    };
    return bytes(layer.router) + of_matrices(layer) + (layer.shared ? of_matrices(*layer.shared) : 0) +
           (layer.latent ? bytes(layer.latent->into) + bytes(layer.latent->out_of) : 0);
}

void check_against_up(const char* name, const Weights& weights, const Shape& wanted) {
    require(checked_shape(name, weights) == wanted, name, " has shape ", weights.shape, ", and must have ", wanted,
            " to match up");
}

void check_norm(const char* name, const std::optional<RmsNorm>& norm, int64_t cols) {
    require(!norm || (std::ssize(norm->weights) == cols && norm->epsilon >= 0), name, " must have ", cols,
            " weights, and an epsilon that is not negative");
}

void check_steps_for_device(const LayerWeights& layer, const Context& context) {
    if (context.state().gpu &&
        (layer.input_norm || (layer.latent && layer.latent->norm) || Reweigher(layer).is_needed())) {
        fail(Status::unsupported, "this layer has a norm or a way of weighing experts that ", context.device(),
             " lacks: run it on the CPU, or take its experts alone");
    }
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
        exact.context = options.context.state().for_routing.value_or(options.context);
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

/// A layer's own scratch, wherever the layer runs.
class RoutingScratch {
  public:
    template <class Layout>
    RoutingScratch(Context::State& context, void* stream, Layout layout) {
        if (!context.gpu) {
            on_host_.emplace(context.routing, layout);
            return;
        }
        Carver sizing;
        layout(sizing);
        on_gpu_ = context.gpu->routing_scratch(sizing.used(), stream);
        Carver carver(on_gpu_.data);
        layout(carver);
    }

  private:
    std::optional<ScratchPool::Lease> on_host_;
    gpu::Scratch on_gpu_;
};

}  // namespace

void LayerWeights::validate() const {
    check_matrices(*this, experts);
    const int64_t count = up.shape.experts, hidden = hidden_size();
    if (latent) {
        check_against_up("the projection into the experts", latent->into, {1, up.shape.cols, hidden});
        check_against_up("the projection out of the experts", latent->out_of, {1, hidden, up.shape.cols});
        check_norm("the latent norm", latent->norm, up.shape.cols);
    }
    check_norm("input_norm", input_norm, hidden);
    require(routing_scales.empty() || std::ssize(routing_scales) == count, "routing_scales has ", routing_scales.size(),
            " values, and there are ", count, " experts");
    require(
        !mixer_jitter || (*mixer_jitter >= 0 && routing.bias.empty() && routing.groups == 1 && token_experts.rows == 0),
        "mixer_jitter must not be negative, and needs experts that are chosen by their logits alone");
    check_against_up("router", router, {1, count, hidden});
    check_routing(routing, count);
    require(experts.expert_map.empty(), "expert_map is set, and a layer's router picks among the experts themselves");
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
    return bytes_of_layer(*this, [](const Weights& matrix) { return matrix.packed_bytes(); });
}

int64_t LayerWeights::packed_bytes(const Context& context, const PackOptions& options) const {
    return bytes_of_layer(*this, [&](const Weights& matrix) { return matrix.packed_bytes(context, options); });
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
    int64_t hidden;
    Reweigher reweigher;
    std::optional<Normalizer> input_norm, latent_norm;
    std::optional<Linear> into_latent, out_of_latent;
    gpu::Device* gpu = context.state().gpu.get();
    std::shared_ptr<void> logit_bias_on_gpu, token_experts_on_gpu;

    State(const LayerWeights& weights, const Experts& routed, const Builder& build)
        : context(build.options.context),
          router(weights.routing, build.options),
          logits(build.logits(weights.router)),
          logit_bias(weights.router_bias.begin(), weights.router_bias.end()),
          token_experts(weights.token_experts.rows * top_k()),
          experts(routed),
          hidden(weights.hidden_size()),
          reweigher(weights) {
        check_steps_for_device(weights, context);
        if (weights.input_norm) input_norm.emplace(*weights.input_norm, context.state().cpu);
        if (const auto& latent = weights.latent) {
            into_latent.emplace(build.load(latent->into), build.options);
            out_of_latent.emplace(build.load(latent->out_of), build.options);
            if (latent->norm) latent_norm.emplace(*latent->norm, context.state().cpu);
        }
        for (int64_t i = 0; i < std::ssize(token_experts); ++i) {
            token_experts[i] = static_cast<int32_t>(integer_at(weights.token_experts, i / top_k(), i % top_k()));
        }
        if (gpu != nullptr) {
            logit_bias_on_gpu = gpu->upload(std::as_bytes(std::span(logit_bias)));
            token_experts_on_gpu = gpu->upload(std::as_bytes(std::span(token_experts)));
        }
        if (!weights.shared) return;
        shared = build.experts(*weights.shared, {weights.shared->activation});
        if (weights.shared->output_gate) shared_gate = build.logits(*weights.shared->output_gate);
    }

    int64_t top_k() const { return router.config().top_k; }
    int64_t vocabulary() const { return std::ssize(token_experts) / top_k(); }
    int64_t chunk_tokens(int64_t tokens) const {
        const int64_t copies = (shared ? 2 : 0) + (input_norm ? 1 : 0) + (into_latent ? 1 : 0);
        const int64_t bytes = 4 * (experts.num_experts() + 2 * top_k() + copies * hidden);
        if (experts.streams()) return tokens_to_stream(tokens, experts.hidden_size());
        if (!context.state().multiplier) return moeq::chunk_tokens(tokens, bytes);
        // Every chunk reads all the weights, which costs a GPU more than it saves in scratch.
        return moeq::chunk_tokens(tokens, bytes, 512 << 20, INT64_MAX);
    }

    /// `token_ids` is null if the caller gave none.
    void check_inputs(const ConstMatrix& x, const ConstMatrix* token_ids, const Staging& staging) const {
        check_floats("x", x, kAny, hidden);
        if (token_ids != nullptr) check_integers("token_ids", *token_ids, x.rows, 1);
        if (vocabulary() == 0) return;
        if (token_ids == nullptr)
            fail(Status::invalid_argument, "this layer picks experts by token id, and needs token_ids");
        if (!staging.on_host("token_ids", *token_ids)) return;
        for (int64_t t = 0; t < x.rows; ++t) {
            const int64_t id = integer_at(*token_ids, t, 0);
            require(id >= 0 && id < vocabulary(), "token_ids[", t, "] is ", id, ", and must be from 0 to ",
                    vocabulary() - 1);
        }
    }

    /// Adds the bias to the scores, and looks up the tokens' experts if the layer routes by them.
    void prepare_routing(const Matrix& scores, const ConstMatrix& token_ids, const Matrix& ids, void* stream) const {
        if (logit_bias.empty() && vocabulary() == 0) return;
        if (gpu != nullptr) {
            return gpu->prepare_routing({static_cast<const float*>(logit_bias_on_gpu.get()),
                                         static_cast<const int32_t*>(token_experts_on_gpu.get()), vocabulary()},
                                        scores, token_ids, ids, stream);
        }
        for (int64_t t = 0; t < scores.rows; ++t) {
            for (size_t e = 0; e < logit_bias.size(); ++e) floats_of(scores)[t * scores.cols + e] += logit_bias[e];
            if (vocabulary() == 0) continue;
            const int32_t* mine = &token_experts[integer_at(token_ids, t, 0) * top_k()];
            for (int64_t k = 0; k < top_k(); ++k) set_integer(ids, t, k, mine[k]);
        }
    }

    /// Routes the tokens of x, whose ids start at row `first`, and writes as many rows of the others.
    void route(const ConstMatrix& x, const ConstMatrix& token_ids, int64_t first, Matrix scores, Matrix ids,
               Matrix weights, const CallOptions& call) const {
        const bool timed_gpu = gpu != nullptr && call.times != nullptr;
        if (timed_gpu) gpu->wait(call.stream);
        Stopwatch watch(call.times);
        const CallOptions untimed{.stream = call.stream};
        scores.rows = ids.rows = weights.rows = x.rows;
        logits(x, scores, untimed);
        prepare_routing(scores, vocabulary() != 0 ? token_ids.slice(first, x.rows) : token_ids, ids, call.stream);
        vocabulary() == 0 ? router(scores, ids, weights, untimed) : router.weigh(scores, ids, weights, untimed);
        if (reweigher.is_needed()) reweigher(scores, ids, weights);
        if (timed_gpu) gpu->wait(call.stream);
        watch.lap(&StageTimes::route);
    }

    /// A chunk's scratch.
    struct Room {
        Matrix scores, ids, weights, partial, normalized, latent;
    };

    /// The tokens as the router takes them.
    ConstMatrix normalize(const ConstMatrix& x, const Matrix& room) const {
        if (!input_norm) return x;
        input_norm->normalize(x, room);
        return room.slice(0, x.rows);
    }

    /// y = base + the shared expert's output. It overwrites the room's routing.
    void add_shared(const float* base, const ConstMatrix& x, const Room& room, const Matrix& y,
                    const CallOptions& call) const {
        auto* ids = static_cast<int32_t*>(room.ids.data);
        float* weights = floats_of(room.weights);
        if (shared_gate) (*shared_gate)(x, {weights, x.rows, 1}, {.stream = call.stream});
        if (gpu != nullptr) {
            gpu->route_to_shared(ids, weights, x.rows, shared_gate.has_value(), call.stream);
        } else {
            std::fill_n(ids, x.rows, 0);
            for (float& weight : std::span(weights, x.rows)) weight = shared_gate ? 1 / (1 + std::exp(-weight)) : 1;
        }
        if (shared) shared->add_to(base, x, {ids, x.rows, 1}, {weights, x.rows, 1}, y, {call.stream, call.times});
    }

    /// The tokens' ids start at row `first` of `token_ids`.
    void run_chunk(ConstMatrix x, const ConstMatrix& token_ids, int64_t first, const Room& room, const Matrix& y,
                   const CallOptions& call) const {
        const auto rows = [&](const Matrix& matrix) { return matrix.slice(0, x.rows); };
        const bool shared_first = shared && !into_latent && !input_norm;
        if (shared_first) add_shared(nullptr, x, room, rows(room.partial), call);
        x = normalize(x, room.normalized);
        route(x, token_ids, first, room.scores, room.ids, room.weights, call);
        if (input_norm) input_norm->apply_weights(rows(room.normalized));

        const Matrix routed = shared && !shared_first ? rows(room.partial) : y;
        if (into_latent && out_of_latent) {
            const Matrix latent = rows(room.latent);
            (*into_latent)(x, latent, {call.stream, call.times});
            experts(latent, rows(room.ids), rows(room.weights), latent, call);
            if (latent_norm) {
                latent_norm->normalize(latent, latent);
                latent_norm->apply_weights(latent);
            }
            (*out_of_latent)(latent, routed, {call.stream, call.times});
        } else {
            experts.add_to(shared_first ? floats_of(room.partial) : nullptr, x, rows(room.ids), rows(room.weights),
                           routed, call);
        }
        if (shared && !shared_first) add_shared(floats_of(routed), x, room, y, call);
    }

    void check_call(const ConstMatrix& x, const ConstMatrix* token_ids, const Matrix& y, const CallOptions& call,
                    const Staging& staging) const {
        check_inputs(x, token_ids, staging);
        experts.check_mask(call.mask);
        check_floats("out", y, x.rows, hidden);
        check_overlap("out", y, "x", x);
        if (token_ids != nullptr) check_overlap("out", y, "token_ids", *token_ids);
    }

    void run(ConstMatrix x, const ConstMatrix* token_ids, Matrix y, const CallOptions& call) const {
        Staging staging(gpu, call);
        check_call(x, token_ids, y, call, staging);
        const ConstMatrix numbers = vocabulary() != 0 ? staging.input("token_ids", *token_ids) : ConstMatrix();
        x = staging.input("x", x);
        y = staging.output("out", y);

        const int64_t chunk = chunk_tokens(x.rows);
        Room room;
        const RoutingScratch scratch(context.state(), call.stream, [&](Carver& carver) {
            room.scores = carve_matrix<float>(carver, chunk, experts.num_experts());
            room.ids = carve_matrix<int32_t>(carver, chunk, top_k());
            room.weights = carve_matrix<float>(carver, chunk, top_k());
            if (shared) room.partial = carve_matrix<float>(carver, chunk, hidden);
            if (input_norm) room.normalized = carve_matrix<float>(carver, chunk, hidden);
            if (into_latent) room.latent = carve_matrix<float>(carver, chunk, experts.hidden_size());
        });
        for_each_chunk(x.rows, chunk, [&](int64_t first, int64_t count) {
            run_chunk(x.slice(first, count), numbers, first, room, y.slice(first, count), call);
        });
        staging.finish();
    }

    void route_all(ConstMatrix x, const ConstMatrix* token_ids, Matrix ids, Matrix weights,
                   const CallOptions& call) const {
        Staging staging(gpu, call);
        check_inputs(x, token_ids, staging);
        check_integers("ids", ids, x.rows, top_k());
        check_floats("weights", weights, x.rows, top_k());
        for (const ConstMatrix* input : {&std::as_const(x), token_ids}) {
            if (input == nullptr) continue;
            check_overlap("ids", ids, input == &x ? "x" : "token_ids", *input);
            check_overlap("weights", weights, input == &x ? "x" : "token_ids", *input);
        }
        check_apart("ids and weights", ids, weights);
        const ConstMatrix numbers = vocabulary() != 0 ? staging.input("token_ids", *token_ids) : ConstMatrix();
        x = staging.input("x", x);
        ids = staging.output("ids", ids);
        weights = staging.output("weights", weights);

        const int64_t chunk = chunk_tokens(x.rows);
        Matrix scores, normalized;
        const RoutingScratch scratch(context.state(), call.stream, [&](Carver& carver) {
            scores = carve_matrix<float>(carver, chunk, experts.num_experts());
            if (input_norm) normalized = carve_matrix<float>(carver, chunk, hidden);
        });
        for_each_chunk(x.rows, chunk, [&](int64_t first, int64_t count) {
            route(normalize(x.slice(first, count), normalized), numbers, first, scores, ids.slice(first, count),
                  weights.slice(first, count), call);
        });
        staging.finish();
    }
};

Layer::Layer(const LayerWeights& weights, const Options& options, const PackOptions& packing) {
    weights.validate();
    check_options(options);
    const Builder build{options, packing};
    state_ = std::make_shared<const State>(weights, build.experts(weights, weights.experts), build);
}

Layer::Layer(const LayerWeights& weights, const Experts& routed, const Options& options, const PackOptions& packing)
    : state_(std::make_shared<const State>(weights, routed, Builder{options, packing})) {}

void Layer::operator()(ConstMatrix x, Matrix y, const CallOptions& call) const { state_->run(x, nullptr, y, call); }

void Layer::operator()(ConstMatrix x, ConstMatrix token_ids, Matrix y, const CallOptions& call) const {
    state_->run(x, &token_ids, y, call);
}

Pending Layer::submit(ConstMatrix x, Matrix y, const CallOptions& call) const {
    state_->check_call(x, nullptr, y, call, Staging(state_->gpu, call));
    return state_->context.state().submit(call, [=, *this](const CallOptions& own) { (*this)(x, y, own); });
}

Pending Layer::submit(ConstMatrix x, ConstMatrix token_ids, Matrix y, const CallOptions& call) const {
    state_->check_call(x, &token_ids, y, call, Staging(state_->gpu, call));
    return state_->context.state().submit(call, [=, *this](const CallOptions& own) { (*this)(x, token_ids, y, own); });
}

void Layer::route(ConstMatrix x, Matrix ids, Matrix weights, const CallOptions& call) const {
    state_->route_all(x, nullptr, ids, weights, call);
}

void Layer::route(ConstMatrix x, ConstMatrix token_ids, Matrix ids, Matrix weights, const CallOptions& call) const {
    state_->route_all(x, &token_ids, ids, weights, call);
}

const Router& Layer::router() const { return state_->router; }

const Experts& Layer::experts() const { return state_->experts; }

int64_t Layer::hidden_size() const { return state_->hidden; }

int64_t Layer::vocabulary() const { return state_->vocabulary(); }

std::string Layer::explain(int64_t tokens) const {
    const int64_t chunk = state_->chunk_tokens(std::clamp<int64_t>(tokens, 0, INT32_MAX));
    std::string text = concat("router: ", state_->logits.explain(chunk), "\n",
                              experts().explain(ceil_div(chunk * state_->top_k(), experts().num_experts())));
    const std::optional<Experts>& shared = state_->shared;
    std::istringstream lines(shared ? shared->explain(chunk) : "");
    for (std::string line; std::getline(lines, line);) text += "\nshared " + line;
    if (const auto& into = state_->into_latent) text += "\ninto latent: " + into->explain(chunk);
    if (const auto& out_of = state_->out_of_latent) text += "\nout of latent: " + out_of->explain(chunk);
    return text;
}

}  // namespace moeq
