#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "commands.hpp"
#include "support/names.hpp"
#include "terminal.hpp"
#include "validation/reference.hpp"
#include "validation/synthetic.hpp"

namespace moeq::cli {
namespace {

using validation::Rng;

/// A layer to check, and how to build it.
struct Subject {
    Json identity;
    std::string name;
    LayerWeights weights;
    std::function<Layer(const Options&)> build;
};

Subject built_in(Format format) {
    constexpr int64_t kExperts = 8, kHidden = 512, kIntermediate = 256;
    Rng rng(1);
    const auto bank = [&](int64_t rows, int64_t cols) {
        return validation::random_weights(format, {kExperts, rows, cols}, rng);
    };
    const LayerWeights weights{.router = validation::random_weights("f32", {1, kExperts, kHidden}, rng),
                               .routing = {.top_k = 3},
                               .gate = bank(kIntermediate, kHidden),
                               .up = bank(kIntermediate, kHidden),
                               .down = bank(kHidden, kIntermediate)};
    return {{{"format", format.name()}}, format.name(), weights, [=](const Options& o) { return Layer(weights, o); }};
}

std::vector<Subject> subjects(const VerifyArguments& arguments) {
    std::vector<Subject> all;
    if (arguments.file) {
        const Checkpoint model(*arguments.file);
        for (const int n : arguments.layers.empty() ? model.moe_layers() : arguments.layers) {
            all.push_back({{{"layer", n}}, concat(n), model.weights(n), [=](const Options& options) {
                               return model.layer(n, options);
                           }});
        }
        return all;
    }
    const std::vector<Format> named(arguments.formats.begin(), arguments.formats.end());
    for (const Format format : named.empty() ? formats() : named) all.push_back(built_in(format));
    return all;
}

/// Each path with each precision, unless the flags or MOEQ_ISA name one. A GPU is one path.
std::vector<OperatorFlags> settings(const OperatorFlags& flags) {
    const Options given = flags.options();
    const char* forced = std::getenv("MOEQ_ISA");
    const bool one_path = on_gpu(given.context) || !flags.isa.empty() || (forced != nullptr && *forced != '\0');
    std::vector<OperatorFlags> all;
    for (const std::string& isa : one_path ? std::vector<std::string>{given.context.isa()} : isas()) {
        OperatorFlags setting = flags;
        setting.isa = isa;
        all.push_back(setting);
        setting.precision = "f32";
        if (given.precision == Precision::automatic) all.push_back(setting);
    }
    return all;
}

std::string path_of(const OperatorFlags& flags) { return same_name(flags.device, "cpu") ? flags.isa : flags.device; }

/// Compares layers built from one subject with float64, which it computes once for each routing that it sees.
class Checker {
  public:
    Checker(const LayerWeights& weights, int64_t tokens) : weights_(weights), tokens_(tokens) {
        Rng rng(2);
        x_ = validation::gaussian(tokens * hidden(), rng);
        token_ids_ = validation::random_token_ids(tokens, weights.token_experts.rows, rng);
    }

    /// The larger of the errors with all tokens in one call and with one token to a call, which uses other kernels.
    double error_of(const Layer& layer) {
        const ConstMatrix x(x_.data(), tokens_, hidden());
        const int64_t top_k = weights_.routing.top_k;
        std::vector<int32_t> ids(tokens_ * top_k);
        std::vector<float> routed(ids.size());
        const ConstMatrix token_ids(token_ids_.data(), tokens_, 1);
        layer.route(x, token_ids, {ids.data(), tokens_, top_k}, {routed.data(), tokens_, top_k});
        if (ids != ids_) {
            ids_ = ids;
            want_ = validation::reference_layer(weights_, x_, ids, token_ids_);
        }
        double worst = 0;
        for (const int64_t batch : {tokens_, int64_t{1}}) {
            std::vector<float> got(x_.size(), std::nanf(""));
            const Matrix y(got.data(), tokens_, hidden());
            for (int64_t t = 0; t < tokens_; t += batch)
                layer(x.slice(t, batch), token_ids.slice(t, batch), y.slice(t, batch));
            const double error = validation::relative_l2(got, want_);
            if (std::isnan(error) || error > worst) worst = error;
        }
        return worst;
    }

  private:
    int64_t hidden() const { return weights_.up.shape.cols; }

    const LayerWeights& weights_;
    int64_t tokens_;
    std::vector<float> x_;
    std::vector<int32_t> token_ids_;
    std::vector<int32_t> ids_;
    std::vector<double> want_;
};

}  // namespace

Report verify(const VerifyArguments& arguments) {
    const std::vector<OperatorFlags> all_settings = settings(arguments.flags);
    const std::vector<Subject> all_subjects = subjects(arguments);
    const char* kind = arguments.file ? "layer" : "format";
    std::vector<std::vector<std::string>> table = {{kind}};
    for (const OperatorFlags& flags : all_settings) table[0].push_back(path_of(flags) + " " + flags.precision);

    const Progress progress;
    Json checks = Json::array();
    int failures = 0;
    for (const Subject& subject : all_subjects) {
        progress.show(concat("verifying ", kind, " ", subject.name), table.size() - 1, all_subjects.size());
        Checker checker(subject.weights, arguments.tokens);
        table.push_back({subject.name});
        for (const OperatorFlags& flags : all_settings) {
            const Layer layer = subject.build(flags.options());
            const double tolerance =
                validation::tolerance(validation::precision_in(layer.explain(1) + layer.explain(arguments.tokens)));
            const double error = checker.error_of(layer);
            const bool passed = error <= tolerance;
            failures += passed ? 0 : 1;
            Json check = subject.identity;
            check.update({{"device", flags.device},
                          {"isa", flags.isa},
                          {"precision", flags.precision},
                          {"error", error},
                          {"tolerance", tolerance},
                          {"passed", passed}});
            checks.push_back(check);
            table.back().push_back(fmt::format("{:.1e}{}", error, passed ? "" : " FAILED"));
        }
    }
    const std::string text = fmt::format(
        "Relative L2 error against float64, {} tokens. Limits: {:.0e} in int8, {:.0e} in bf16, {:.0e} in f32.\n\n{}\n"
        "verify: {} passed, {} failed\n",
        arguments.tokens, validation::tolerance(Precision::int8), validation::tolerance(Precision::bf16),
        validation::tolerance(Precision::f32), format_table(table), std::ssize(checks) - failures, failures);
    return {{{"tokens", arguments.tokens}, {"checks", checks}, {"passed", failures == 0}}, text, failures == 0};
}

}  // namespace moeq::cli
