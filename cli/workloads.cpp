#include "workloads.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <regex>
#include <set>

#include "checkpoint/memory_check.hpp"
#include "moe/context.hpp"
#include "shapes.hpp"
#include "support/arithmetic.hpp"
#include "support/names.hpp"
#include "support/stopwatch.hpp"
#include "support/system.hpp"
#include "validation/synthetic.hpp"

namespace moeq::cli {
namespace {

/// Workloads rotate through at least this much, where they have the choice: more than any last-level cache.
constexpr int64_t kPastTheCache = int64_t{1} << 30;
constexpr int64_t kManyTokens = 4096;

/// What one slot costs.
struct SlotCost {
    Context context;
    PackOptions packing;
    int64_t bytes = 0;
    int64_t operations = 0;

    void add(const Weights& weights) {
        bytes += weights.packed_bytes(context, packing) / weights.shape.experts;
        operations += 2 * weights.shape.rows * weights.shape.cols;
    }
    /// Of a LayerWeights or a SharedExpert.
    void add_matrices(const auto& expert) {
        if (expert.gate) add(*expert.gate);
        add(expert.up);
        add(expert.down);
    }
    Call call(std::span<const int32_t> ids, std::function<void(const CallOptions&)> run) const {
        return {std::move(run), bytes * std::ssize(std::set(ids.begin(), ids.end())), operations * std::ssize(ids)};
    }
};

template <class Build>
auto timed_build(Workload& workload, int64_t bytes, const Options& options, Build build) {
    const Clock::time_point start = Clock::now();
    auto built = build();
    workload.pack_seconds += std::chrono::duration<double>(Clock::now() - start).count();
    workload.packed_bytes += options.repack ? bytes : 0;
    return built;
}

/// Random weights, and fresh random routing for every call.
class SyntheticExperts : public Workload {
  public:
    SyntheticExperts(const NamedShape& shape, Format format, Format down_format, double skew, const Options& options,
                     bool widen)
        : shape_(shape), skew_(skew), context_(options.context), cost_{options.context, {.widen = widen}} {
        const auto bank = [&](Format bank_format, int64_t rows, int64_t cols) -> Operand {
            Weights weights = validation::random_weights(bank_format, {shape.experts, rows, cols}, rng_);
            cost_.add(weights);
            if (!options.repack) return weights;
            return timed_build(*this, weights.packed_bytes(), options,
                               [&] { return weights.pack(options.context, cost_.packing); });
        };
        const Operand gate = bank(format, shape.intermediate, shape.hidden);
        const Operand up = bank(format, shape.intermediate, shape.hidden);
        experts_.emplace(gate, up, bank(down_format, shape.hidden, shape.intermediate), ExpertsConfig{}, options);
        description = fmt::format("{}: hidden {}, intermediate {}, top-{} of {} experts, {} gate and up, {} down",
                                  shape.name, shape.hidden, shape.intermediate, shape.top_k, shape.experts,
                                  format.name(), down_format.name());
        kernels = experts_->explain(kManyTokens);
        inputs = outputs = shape.hidden;
        model_layers = shape.layers;
    }

    Call next(ConstMatrix x, Matrix y) override {
        const int top_k = shape_.top_k;
        std::vector<int32_t> drawn(x.rows * top_k);
        const std::vector<float> even(drawn.size(), 1.0F / static_cast<float>(top_k));
        validation::random_routing(drawn, top_k, shape_.experts, skew_, rng_);
        const Placed ids(context_, {drawn.data(), x.rows, top_k}), weights(context_, {even.data(), x.rows, top_k});
        return cost_.call(drawn,
                          [=, this](const CallOptions& call) { (*experts_)(x, ids.matrix, weights.matrix, y, call); });
    }

  private:
    NamedShape shape_;
    double skew_;
    Context context_;
    validation::Rng rng_{1};
    SlotCost cost_;
    std::optional<Experts> experts_;
};

/// Random matrices that take turns.
class SyntheticDense : public Workload {
  public:
    SyntheticDense(const NamedShape& shape, Format format, const Options& options, bool widen)
        : cost_{options.context, {.widen = widen}} {
        validation::Rng rng(1);
        for (int64_t held = 0; held < kPastTheCache; held += cost_.bytes) {
            const Weights weights = validation::random_weights(format, {1, shape.intermediate, shape.hidden}, rng);
            if (matrices_.empty()) cost_.add(weights);
            const auto build = [&] {
                return Linear(options.repack ? Operand(weights.pack(options.context, cost_.packing)) : weights,
                              options);
            };
            matrices_.push_back(timed_build(*this, weights.packed_bytes(), options, build));
        }
        description = fmt::format("dense: {} rows of {} columns, {}", shape.intermediate, shape.hidden, format.name());
        kernels = matrices_[0].explain(kManyTokens);
        inputs = shape.hidden;
        outputs = shape.intermediate;
    }

    Call next(ConstMatrix x, Matrix y) override {
        const Linear& matrix = matrices_[turn_++ % matrices_.size()];
        return {[&matrix, x, y](const CallOptions& call) { matrix(x, y, call); }, cost_.bytes,
                cost_.operations * x.rows};
    }

  private:
    SlotCost cost_;
    std::vector<Linear> matrices_;
    size_t turn_ = 0;
};

/// A model's layers, which take turns, each with its own router.
class ModelLayers : public Workload {
  public:
    ModelLayers(const Checkpoint& model, std::vector<int> numbers, const Options& options, const Progress& progress)
        : context_(options.context) {
        model_layers = std::ssize(model.moe_layers());
        // A cache is shared by all the layers, so then all take part.
        const bool streams = options.repack && model.streams(options.context);
        if (numbers.empty()) numbers = streams ? model.moe_layers() : sample(model);
        const SlotCost nothing{options.context, {.widen = options.repack && model.widens() && !streams}};
        int64_t held = 0;
        for (const int number : numbers) {
            progress.show(concat("loading layer ", number), layers_.size(), numbers.size());
            const LayerWeights weights = model.weights(number);
            held += weights.packed_bytes();
            const auto build = [&] { return model.layer(number, options); };
            Timed& timed = layers_.emplace_back(
                Timed{timed_build(*this, streams ? 0 : weights.packed_bytes(), options, build), nothing, nothing});
            timed.routed.add_matrices(weights);
            if (weights.shared) timed.shared.add_matrices(*weights.shared);
        }
        timed_layers = std::ssize(layers_);
        may_be_cached = held < kPastTheCache / 4;
        description =
            fmt::format("{}: {} of its {} MoE layers in turn", model.architecture(), timed_layers, model_layers);
        kernels = layers_[0].layer.explain(kManyTokens);
        inputs = outputs = layers_[0].layer.hidden_size();
    }

    Call next(ConstMatrix x, Matrix y) override {
        const Timed& timed = layers_[turn_++ % layers_.size()];
        const Layer& layer = timed.layer;
        const Placed token_ids(context_,
                               {validation::random_token_ids(x.rows, layer.vocabulary(), rng_).data(), x.rows, 1});
        const int64_t top_k = layer.router().config().top_k;
        std::vector<int32_t> ids(x.rows * top_k);
        std::vector<float> weights(ids.size());
        layer.route(x, token_ids.matrix, {ids.data(), x.rows, top_k}, {weights.data(), x.rows, top_k});
        Call call =
            timed.routed.call(ids, [=, &layer](const CallOptions& options) { layer(x, token_ids.matrix, y, options); });
        call.weight_bytes += timed.shared.bytes;
        call.operations += timed.shared.operations * x.rows;
        return call;
    }

    std::optional<CacheStats> cache_stats() const override { return layers_[0].layer.experts().cache_stats(); }

  private:
    struct Timed {
        Layer layer;
        SlotCost routed;
        SlotCost shared;
    };

    /// Evenly spaced layers, since the first and the last are often in better formats.
    static std::vector<int> sample(const Checkpoint& model) {
        const std::vector<int>& all = model.moe_layers();
        const int64_t count =
            std::min<int64_t>(std::ssize(all), ceil_div(kPastTheCache, model.weights(all[0]).packed_bytes()));
        std::vector<int> numbers(count);
        for (int64_t i = 0; i < count; ++i) numbers[i] = all[(2 * i + 1) * std::ssize(all) / (2 * count)];
        return numbers;
    }

    Context context_;
    std::vector<Timed> layers_;
    validation::Rng rng_{1};
    size_t turn_ = 0;
};

NamedShape shape_of(const std::string& text) {
    std::smatch sizes;
    if (!std::regex_match(text, sizes, std::regex(R"(([1-9]\d{0,4})x([1-9]\d{0,4})x([1-9]\d{0,4})x([1-9]\d{0,4}))")))
        return find_named(kShapes, text, "shape");
    const auto size = [&](int index) { return std::stoi(sizes[index]); };
    require(size(4) <= size(3), "a token cannot choose ", size(4), " of ", size(3), " experts");
    return {text.c_str(), size(1), size(2), size(3), size(4), 1, "q4_k"};
}

}  // namespace

Placed::Placed(const Context& context, const ConstMatrix& dense) {
    const std::span bytes(static_cast<const std::byte*>(dense.data), dense.rows * dense.cols * size_of(dense.dtype));
    if (const auto& gpu = context.state().gpu) {
        memory = gpu->upload(bytes);
    } else {
        const auto copy = std::make_shared<std::vector<std::byte>>(bytes.begin(), bytes.end());
        memory = {copy, copy->data()};
    }
    matrix = {memory.get(), dense.dtype, dense.rows, dense.cols};
}

std::unique_ptr<Workload> make_workload(const BenchArguments& arguments, const Options& options,
                                        const Progress& progress) {
    if (arguments.file) {
        return std::make_unique<ModelLayers>(Checkpoint(*arguments.file), arguments.layers, options, progress);
    }
    const NamedShape shape = shape_of(arguments.shape);
    const Format format(arguments.format.empty() ? shape.format : arguments.format);
    progress.show("making weights");
    if (shape.experts == 0) {
        require(arguments.down_format.empty() && arguments.skew == 0, "a dense matrix has no --down-format or --skew");
        return std::make_unique<SyntheticDense>(shape, format, options, options.repack && should_widen(kPastTheCache));
    }
    const Format down = arguments.down_format.empty() ? format : Format(arguments.down_format);
    const int64_t needed = shape.experts * (2 * format.row_bytes(shape.hidden) * shape.intermediate +
                                            2 * down.row_bytes(shape.intermediate) * shape.hidden);
    if (const auto available = available_memory(); available && needed > *available) {
        fail(Status::out_of_memory, shape.name, " needs ", format_bytes(needed), ", and ", format_bytes(*available),
             " are available");
    }
    return std::make_unique<SyntheticExperts>(shape, format, down, arguments.skew, options,
                                              options.repack && should_widen(needed));
}

}  // namespace moeq::cli
