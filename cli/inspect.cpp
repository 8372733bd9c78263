#include <fmt/format.h>

#include "checkpoint/memory_check.hpp"
#include "commands.hpp"
#include "estimate.hpp"
#include "support/errors.hpp"

namespace moeq::cli {
namespace {

Json describe(const Weights& weights) {
    const auto [experts, rows, cols] = weights.shape;
    return {{"format", weights.format.name()}, {"shape", {experts, rows, cols}}};
}

/// What could be read of a model. llama.cpp runs architectures that `Checkpoint` does not, and from a GGUF file only.
struct Model {
    std::string architecture;
    std::vector<std::filesystem::path> files;
    std::vector<int> moe_layers;
    std::function<LayerWeights(int)> layer;
    std::optional<gguf::Outline> outline;
    std::string why_no_layers;

    explicit Model(const std::string& file) {
        try {
            const Checkpoint whole(file);
            architecture = whole.architecture();
            files = whole.files();
            moe_layers = whole.moe_layers();
            layer = [whole](int number) { return whole.weights(number); };
            outline = outline_of(file);
        } catch (const Error& error) {
            outline = outline_of(file);
            if (!outline) throw;
            architecture = outline->architecture;
            files = outline->files;
            if (outline->absent_shards != 0) return;
            outline->missing_bytes != 0 ? read_headers(file) : do_without_layers(error);
        }
    }

  private:
    static std::optional<gguf::Outline> outline_of(const std::string& file) {
        try {
            return gguf::read_outline(file);
        } catch (const Error&) {
            return std::nullopt;
        }
    }

    void read_headers(const std::string& file) {
        try {
            const std::shared_ptr<const LayerSource> source = gguf::open_headers(file);
            moe_layers = source->numbers;
            layer = [source](int number) { return source->read(number, Depth::headers); };
        } catch (const Error& error) {
            do_without_layers(error);
        }
    }

    /// A damaged file stays an error.
    void do_without_layers(const Error& error) {
        const bool is_sound = error.status() == Status::unsupported || (outline && outline->experts == 0);
        if (!is_sound || !outline || !outline->can_run) throw error;
        why_no_layers = error.what();
    }
};

Report list_layers(const Model& model, bool widen) {
    Json layers = Json::array();
    std::vector<std::vector<std::string>> table = {
        {"layer", "experts", "top-k", "hidden", "intermediate", "gate", "up", "down", "shared", "packed"}};
    std::string refusals;
    int64_t total = 0, compact = 0;
    for (const int number : model.moe_layers) {
        LayerWeights layer;
        try {
            layer = model.layer(number);
        } catch (const Error& error) {
            layers.push_back({{"layer", number}, {"error", error.what()}});
            refusals += fmt::format("layer {} cannot run: {}\n", number, error.what());
            continue;
        }
        const auto [experts, intermediate, hidden] = layer.up.shape;
        const int64_t bytes = layer.packed_bytes({}, {.widen = widen});
        total += bytes;
        compact += layer.packed_bytes();
        layers.push_back({{"layer", number},
                          {"experts", experts},
                          {"top_k", layer.routing.top_k},
                          {"hidden", hidden},
                          {"intermediate", intermediate},
                          {"router", describe(layer.router)},
                          {"gate", layer.gate ? describe(*layer.gate) : Json()},
                          {"up", describe(layer.up)},
                          {"down", describe(layer.down)},
                          {"shared_intermediate", layer.shared ? layer.shared->up.shape.rows : 0},
                          {"routes_by_token_id", layer.token_experts.rows != 0},
                          {"packed_bytes", bytes}});
        table.push_back({concat(number), concat(experts), concat(layer.routing.top_k), concat(hidden),
                         concat(intermediate), layer.gate ? layer.gate->format.name() : "-", layer.up.format.name(),
                         layer.down.format.name(),
                         layer.shared ? concat(layer.shared->up.shape.rows, " ", layer.shared->up.format.name()) : "-",
                         format_bytes(bytes)});
    }

    std::string text;
    for (const auto& path : model.files) text += printable(path.native()) + "\n";
    text += printable(model.architecture);
    text += layers.empty() ? "\n" : fmt::format(", {} MoE layers\n\n", layers.size());
    if (!model.why_no_layers.empty())
        text += fmt::format("Only the plug-in for llama.cpp runs it. {}\n", model.why_no_layers);
    if (model.outline && model.outline->absent_shards != 0) {
        text += fmt::format("{} of its shards are not here. Their layers are taken to be like those before.\n",
                            model.outline->absent_shards);
    }
    if (table.size() > 1) text += fmt::format("{}\nPacked, these take {}.\n", format_table(table), format_bytes(total));
    if (compact != total)
        text += fmt::format("They are widened for speed. With MOEQ_WIDEN=0 they take {}.\n", format_bytes(compact));
    return {{{"architecture", model.architecture},
             {"files", std::vector<std::string>(model.files.begin(), model.files.end())},
             {"layers", layers},
             {"packed_bytes", total}},
            text + refusals};
}

int64_t stored_bytes(const Model& model) {
    if (model.outline) return model.outline->weight_bytes;
    int64_t bytes = 0;
    for (const auto& path : model.files) bytes += static_cast<int64_t>(std::filesystem::file_size(path));
    return bytes;
}

int64_t routed_bytes(const Model& model) {
    int64_t bytes = 0;
    const auto add = [&](Format format, const Shape& shape) {
        bytes += shape.experts * shape.rows * format.row_bytes(shape.cols);
    };
    if (model.outline) {
        for (const gguf::Outline::Product& product : model.outline->products) {
            if (product.is_routed) add(product.format, product.shape);
        }
        return bytes;
    }
    for (const int number : model.moe_layers) {
        try {
            const LayerWeights layer = model.layer(number);
            bytes +=
                layer.up.packed_bytes() + layer.down.packed_bytes() + (layer.gate ? layer.gate->packed_bytes() : 0);
        } catch (const Error&) {
            continue;  // the list of layers has said why
        }
    }
    return bytes;
}

double part_for_a_token(const Model& model) {
    if (model.outline)
        return static_cast<double>(std::max<int64_t>(model.outline->top_k, 1)) /
               static_cast<double>(std::max<int64_t>(model.outline->experts, 1));
    const LayerWeights last = model.layer(model.moe_layers.back());
    return last.routing.top_k / static_cast<double>(last.up.shape.experts);
}

/// Adds a line on the budget and the disk. Returns the speed with the experts that are missed read from there.
Speed add_streaming(Report& report, const Model& model, int64_t routed, int64_t budget, std::optional<Speed> resident) {
    const double share = std::min(static_cast<double>(budget) / static_cast<double>(routed), 1.0);
    const auto size_of_file = [](const auto& path) { return std::filesystem::file_size(path); };
    const double rate = measure_disk_rate(std::ranges::max(model.files, {}, size_of_file));
    const double used = part_for_a_token(model);
    const double missed = expected_miss_rate(share, used), seconds_for_all = static_cast<double>(routed) / rate;
    report.json["streaming"] = {
        {"ram_budget", budget}, {"expert_bytes", routed}, {"disk_rate", rate}, {"hit_rate", 1 - missed}};
    report.text += fmt::format(
        "stream   a budget of {} holds {:.0f}% of the experts, and about {:.0f}% of a token's. The disk reads {:.1f} "
        "GB/s\n",
        format_bytes(budget), 100 * share, 100 * (1 - missed), 1e-9 * rate);
    if (!resident) return {};
    return {std::min(resident->prompt, kPromptTokens / (seconds_for_all * (1 - share))),
            1 / (1 / resident->generation + seconds_for_all * used * missed)};
}

}  // namespace

Report inspect(const InspectArguments& arguments) {
    const Model model(arguments.file);
    const bool widen = should_widen(stored_bytes(model));
    Report report = list_layers(model, widen);
    const gguf::Outline* outline = model.outline && model.outline->can_run ? &*model.outline : nullptr;

    const int64_t weights =
        stored_bytes(model) + (outline != nullptr ? (widen ? outline->widening_bytes : outline->packing_bytes) : 0);
    const int64_t cache = outline != nullptr ? outline->cache_bytes(arguments.context) : 0;
    const int64_t missing = model.outline ? model.outline->missing_bytes : 0;
    const std::optional<int64_t> available = spare_memory();
    const bool fits = weights + cache <= available.value_or(INT64_MAX);
    report.json.update({{"weight_bytes", weights},
                        {"missing_bytes", missing},
                        {"context", arguments.context},
                        {"cache_bytes", outline != nullptr ? Json(cache) : Json()},
                        {"available_bytes", available ? Json(*available) : Json()},
                        {"fits", available ? Json(fits) : Json()},
                        {"streaming", Json()},
                        {"estimate", Json()}});
    std::string& text = report.text;
    text +=
        fmt::format("\nweights  {}{}\n", format_bytes(weights),
                    missing != 0 ? fmt::format(". The file is cut short: {} is missing", format_bytes(missing)) : "");
    if (outline != nullptr)
        text += fmt::format("cache    {} for {} tokens, in f16\n", format_bytes(cache), arguments.context);
    if (available) {
        text += fmt::format("memory   {} in the {} available\n", fits ? "it fits" : "it does not fit",
                            format_bytes(*available));
    }
    const int64_t routed = routed_bytes(model), left = available.value_or(0) - (weights - routed) - cache;
    const int64_t asked = arguments.ram_budget ? *arguments.ram_budget : ram_budget_setting().value_or(0);
    const int64_t budget = routed == 0 ? 0
                                       : (asked != 0 || !is_too_large_to_pack(weights, available.value_or(INT64_MAX))
                                              ? asked
                                              : default_ram_budget(left));
    if (outline == nullptr || outline->products.empty()) {
        if (budget != 0) add_streaming(report, model, routed, budget, {});
        text += "speed    not estimated: that needs a whole model in GGUF, in formats that moeq knows\n";
        return report;
    }

    const Context context = Context::shared({.threads = arguments.threads});
    Speed speed = estimate_speed(*outline, arguments.context, widen && budget == 0, context, Progress());
    if (budget != 0) speed = add_streaming(report, model, routed, budget, speed);
    report.json["estimate"] = {
        {"threads", context.threads()}, {"prompt", speed.prompt}, {"generation", speed.generation}};
    text += fmt::format("speed    about {} tokens/s for a prompt and {} to generate, in llama.cpp on {} threads{}\n",
                        format_rate(speed.prompt), format_rate(speed.generation), context.threads(),
                        fits || budget != 0 ? "" : ", if it did fit");
    return report;
}

}  // namespace moeq::cli
