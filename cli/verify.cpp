#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <utility>

#include "commands.hpp"
#include "dumps.hpp"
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

struct Errors {
    double exact = 0;
    /// Against a reference that rounds its operands as the kernels do.
    double rounded = 0;
};

/// Compares layers built from one subject with float64, which it computes once for each routing and rounding.
class Checker {
  public:
    Checker(const LayerWeights& weights, int64_t tokens) : weights_(weights), tokens_(tokens) {
        Rng rng(2);
        x_ = validation::gaussian(tokens * hidden(), rng);
        token_ids_ = validation::random_token_ids(tokens, weights.token_experts.rows, rng);
    }

    /// The larger of the errors with all tokens in one call and with one token to a call, which uses other kernels.
    Errors errors_of(const Layer& layer, bool on_gpu, Dumps& dumps) {
        const ConstMatrix x(x_.data(), tokens_, hidden());
        const int64_t top_k = weights_.routing.top_k;
        std::vector<int32_t> ids(tokens_ * top_k);
        std::vector<float> routed(ids.size());
        const ConstMatrix token_ids(token_ids_.data(), tokens_, 1);
        layer.route(x, token_ids, {ids.data(), tokens_, top_k}, {routed.data(), tokens_, top_k});
        dumps.add("ids", std::as_bytes(std::span(ids)));
        dumps.add("weights", std::as_bytes(std::span(routed)));
        if (std::exchange(ids_, ids) != ids) references_.clear();
        Errors worst;
        for (const int64_t batch : {tokens_, int64_t{1}}) {
            std::vector<float> got(x_.size(), std::nanf(""));
            const Matrix y(got.data(), tokens_, hidden());
            for (int64_t t = 0; t < tokens_; t += batch)
                layer(x.slice(t, batch), token_ids.slice(t, batch), y.slice(t, batch));
            dumps.add("output", std::as_bytes(std::span(got)));
            // A CPU picks kernels for each expert, and a GPU for the call. An expert's first lines count.
            const auto explain = [&](int64_t count) {
                return (on_gpu ? "" : layer.experts().explain(std::min(count, batch)) + "\n") + layer.explain(batch);
            };
            keep_worse(worst.exact, validation::relative_l2(got, reference({})));
            keep_worse(worst.rounded, validation::relative_l2(got, reference(explain)));
        }
        return worst;
    }

  private:
    static void keep_worse(double& worst, double error) { worst = std::isnan(error) || error > worst ? error : worst; }

    int64_t hidden() const { return weights_.hidden_size(); }

    const std::vector<double>& reference(const validation::Explain& explain) {
        std::vector<validation::Rounding> key;
        std::istringstream lines(explain ? explain(1) + "\n" + explain(tokens_) : "");
        for (std::string line; std::getline(lines, line);) key.push_back(validation::rounding_in(line));
        if (std::ranges::count(key, validation::Rounding()) == std::ssize(key)) key.clear();
        std::vector<double>& values = references_[key];
        if (values.empty()) values = validation::reference_layer(weights_, x_, ids_, token_ids_, explain);
        return values;
    }

    const LayerWeights& weights_;
    int64_t tokens_;
    std::vector<float> x_;
    std::vector<int32_t> token_ids_;
    std::vector<int32_t> ids_;
    std::map<std::vector<validation::Rounding>, std::vector<double>> references_;
};

}  // namespace

Report verify(const VerifyArguments& arguments) {
    const std::vector<OperatorFlags> all_settings = settings(arguments.flags);
    const std::vector<Subject> all_subjects = subjects(arguments);
    const char* kind = arguments.file ? "layer" : "format";
    Dumps dumps(arguments.dump, arguments.compare);
    const auto sink = [&](const char* stage, std::span<const std::byte> bytes) { dumps.add(stage, bytes); };
    std::vector<Options> all_options;
    std::vector<std::vector<std::string>> exact_table = {{kind}};
    for (const OperatorFlags& flags : all_settings) {
        all_options.push_back(dumps.wanted() ? flags.options(sink) : flags.options());
        exact_table[0].push_back(path_of(flags) + " " + flags.precision);
    }
    std::vector<std::vector<std::string>> rounded_table = exact_table;

    const Progress progress;
    Json checks = Json::array();
    std::string differences;
    int failures = 0;
    for (const Subject& subject : all_subjects) {
        progress.show(concat("verifying ", kind, " ", subject.name), exact_table.size() - 1, all_subjects.size());
        Checker checker(subject.weights, arguments.tokens);
        exact_table.push_back({subject.name});
        rounded_table.push_back({subject.name});
        for (size_t i = 0; i < all_settings.size(); ++i) {
            const OperatorFlags& flags = all_settings[i];
            const Context& context = all_options[i].context;
            const Layer layer = subject.build(all_options[i]);
            const double tolerance =
                validation::tolerance(validation::precision_in(layer.explain(1) + layer.explain(arguments.tokens)));
            const Errors errors = checker.errors_of(layer, on_gpu(context), dumps);
            const std::string name = concat(subject.name, ".", on_gpu(context) ? context.device() : context.isa(), ".",
                                            precision_name(all_options[i].precision));
            const Json different = dumps.finish(name);
            for (const auto& [stage, how] : different.items()) {
                differences += concat(name, ": ", stage, " ", how.get<std::string>(), "\n");
            }
            const bool accurate = errors.exact <= tolerance;
            failures += accurate && different.empty() ? 0 : 1;
            Json check = subject.identity;
            check.update({{"device", flags.device},
                          {"isa", flags.isa},
                          {"precision", flags.precision},
                          {"error", errors.exact},
                          {"rounded_error", errors.rounded},
                          {"tolerance", tolerance},
                          {"passed", accurate && different.empty()}});
            if (!arguments.compare.empty()) check["differences"] = different;
            checks.push_back(check);
            exact_table.back().push_back(fmt::format("{:.1e}{}", errors.exact, accurate ? "" : " FAILED"));
            rounded_table.back().push_back(fmt::format("{:.1e}", errors.rounded));
        }
    }
    if (!arguments.compare.empty()) {
        differences = differences.empty() ? "Every stage has the bits of the dump.\n\n" : differences + "\n";
    }
    const std::string text = fmt::format(
        "Relative L2 error against float64, {} tokens. Limits: {:.0e} in int8, {:.0e} in bf16 and f16, {:.0e} in f32."
        "\n\n{}\nThe same, with the reference's operands rounded as the kernel's are.\n\n{}\n{}"
        "verify: {} passed, {} failed\n",
        arguments.tokens, validation::tolerance(Precision::int8), validation::tolerance(Precision::bf16),
        validation::tolerance(Precision::f32), format_table(exact_table), format_table(rounded_table), differences,
        std::ssize(checks) - failures, failures);
    return {{{"tokens", arguments.tokens}, {"checks", checks}, {"passed", failures == 0}}, text, failures == 0};
}

}  // namespace moeq::cli
