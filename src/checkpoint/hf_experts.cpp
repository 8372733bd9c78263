#include "checkpoint/hf_experts.hpp"

#include <utility>

#include "moe/arguments.hpp"

namespace moeq::hf {
namespace {

/// As `half_of`, for a matrix that may have zero points or biases. Those have no strides, so their rows are copied.
Weights half_with_offsets(Weights fused, int which, bool in_turns, const Keeper& keeper) {
    const auto zero_points = std::exchange(fused.zero_points, {});
    const auto biases = std::exchange(fused.biases, {});
    Weights half = half_of(fused, which, in_turns);
    const auto rows_of = [&]<class T>(std::span<const T> table) {
        if (table.empty() || !keeper.reads_data()) return table.first(table.size() / 2);
        const size_t run = table.size() / (fused.shape.experts * (in_turns ? fused.shape.rows : 2));
        std::vector<T> kept;
        kept.reserve(table.size() / 2);
        for (size_t at = which * run; at < table.size(); at += 2 * run)
            kept.insert(kept.end(), table.data() + at, table.data() + at + run);
        return keeper.keep(std::move(kept));
    };
    half.zero_points = rows_of(zero_points);
    half.biases = rows_of(biases);
    return half;
}

}  // namespace

const MatrixNames* ExpertReader::names_under(const std::string& prefix) const {
    for (const MatrixNames& names : kMatrixNames) {
        for (const char* name : {names.gate, names.up, names.down}) {
            if (matrices_.has_prefix(concat(prefix, name, "."))) return &names;
        }
    }
    return nullptr;
}

const FusedNames* ExpertReader::fused_names_under(const std::string& prefix) const {
    // MLX's `experts.up_proj.scales` belongs to a stack, which has its gate apart.
    if (matrices_.has_prefix(prefix + "experts.gate_proj.")) return nullptr;
    const auto has = [&](const char* name) { return matrices_.has_part_of(prefix + name); };
    for (const FusedNames& names : kFusedNames) {
        if (has(names.gate_up)) return &names;
    }
    // So that the error names what is missing.
    if (has(kFusedNames[0].down)) return &kFusedNames[family_.has(kSquaredReluOnly) ? 1 : 0];
    return has(kFusedNames[2].down) ? &kFusedNames[2] : nullptr;
}

bool ExpertReader::has_gate(const std::string& name) const {
    return &family_ == &kUnknownFamily ? matrices_.has_part_of(name) : !family_.has(kSquaredReluOnly);
}

/// Of the experts in a tensor that holds them all.
int64_t ExpertReader::count_in(const std::string& name) {
    if (config_.experts != 0) return config_.experts;
    const Tensor& codes = matrices_.take_codes(name);
    if (codes.shape.size() < 3 || codes.data.empty())
        codes.refuse("has shape ", spell(codes.shape), ", and is no bank of experts");
    return codes.shape[0];
}

/// `prefix` is that of the first expert.
ExpertReader::Matrices ExpertReader::read_apart(const std::string& prefix, const MatrixNames& names, int64_t width,
                                                auto read_one) {
    Matrices found;
    found.up = read_one(names.up, kAny, width);
    if (has_gate(concat(prefix, names.gate, ".weight"))) found.gate = read_one(names.gate, found.up.shape.rows, width);
    found.down = read_one(names.down, width, found.up.shape.rows);
    return found;
}

ExpertReader::Matrices ExpertReader::read_each(const std::string& prefix, const MatrixNames& names) {
    int64_t experts = config_.experts, width = config_.expert_width;
    if (experts == 0) {
        while (matrices_.has_prefix(concat(prefix, experts, "."))) ++experts;
        width = matrices_.rows_of(concat(prefix, "0.", names.down, ".weight"), false);
    }
    return read_apart(prefix + "0.", names, width, [&](const char* name, int64_t rows, int64_t cols) {
        return matrices_.read_each(prefix, concat(".", name, ".weight"), experts, rows, cols);
    });
}

std::span<const float> ExpertReader::bias_of(const std::string& name, const Weights& bank, bool required) {
    return keeper_.keep(matrices_.floats(name, {bank.shape.experts, bank.shape.rows}, required));
}

ExpertReader::Matrices ExpertReader::read_stacked(const std::string& prefix, const MatrixNames& names,
                                                  ExpertsConfig& biases) {
    const std::string down = concat(prefix, names.down, ".weight");
    const int64_t experts = count_in(down);
    const int64_t width = config_.expert_width != 0 ? config_.expert_width : matrices_.rows_of(down, true);
    Matrices found = read_apart(prefix, names, width, [&](const char* name, int64_t rows, int64_t cols) {
        return matrices_.read(concat(prefix, name, ".weight"), experts, rows, cols);
    });
    if (family_.has(kBiased)) {
        biases.gate_bias = bias_of(concat(prefix, names.gate, ".bias"), found.up, true);
        biases.up_bias = bias_of(concat(prefix, names.up, ".bias"), found.up, true);
        biases.down_bias = bias_of(concat(prefix, names.down, ".bias"), found.down, true);
    }
    return found;
}

/// `experts` is 0 for a shared one, and `width` if the tensors must tell.
ExpertReader::Matrices ExpertReader::read_fused(const std::string& prefix, const FusedNames& names, int64_t experts,
                                                int64_t width) {
    const std::string gate_up = prefix + names.gate_up, down = prefix + names.down;
    const bool gated = &family_ == &kUnknownFamily ? !gate_up.ends_with(".up_proj") : !family_.has(kSquaredReluOnly);
    // [E, H, 2 I] with [E, I, H] can never be taken for [E, 2 I, H] with [E, H, I].
    const Tensor& codes = matrices_.take_codes(gate_up);
    const Sizes& down_shape = matrices_.take_codes(down).shape;
    if (width == 0 && !gated)
        codes.refuse("has no gate beside it, so its shape does not tell its inputs from its outputs");
    const bool transposed = gated && down_shape.size() == 3 && (width == 0 || down_shape[2] == width) &&
                            codes.shape == std::vector{experts, down_shape[2], 2 * down_shape[1]};
    if (width == 0) width = matrices_.rows_of(down, true, transposed);
    Matrices found;
    found.up = matrices_.read(gate_up, experts, kAny, width, transposed);
    if (gated) {
        blame(*codes.file, "tensor " + quote(codes.name), [&] {
            found.gate = half_with_offsets(found.up, 0, family_.has(kBiased), keeper_);
            found.up = half_with_offsets(found.up, 1, family_.has(kBiased), keeper_);
        });
    }
    found.down = matrices_.read(down, experts, width, found.up.shape.rows, transposed);
    return found;
}

void ExpertReader::read_fused_biases(const std::string& prefix, const FusedNames& names, const Shape& up,
                                     ExpertsConfig& biases) {
    const auto read = [&](const char* name, int64_t rows) {
        return matrices_.floats(concat(prefix, name, "_bias"), {up.experts, rows}, true);
    };
    const std::vector<float> both = read(names.gate_up, 2 * up.rows);
    std::vector<float> halves[2];
    for (size_t i = 0; i < both.size(); ++i) halves[i % 2].push_back(both[i]);
    biases.gate_bias = keeper_.keep(std::move(halves[0]));
    biases.up_bias = keeper_.keep(std::move(halves[1]));
    biases.down_bias = keeper_.keep(read(names.down, up.cols));
}

ExpertReader::Matrices ExpertReader::read_saved(const std::string& prefix, ExpertsConfig& biases) {
    const auto read = [&](const char* name, std::span<const float>& bias) {
        std::optional<Weights> bank = matrices_.read_saved(prefix + name);
        if (!bank) matrices_.take(concat(prefix, name, ".header")).reject("has no codes beside it");
        bias = bias_of(concat(prefix, name, ".bias"), *bank, false);
        return *bank;
    };
    Matrices found{.gate = {}, .up = read("up", biases.up_bias), .down = read("down", biases.down_bias)};
    const bool gated =
        &family_ == &kUnknownFamily ? matrices_.has_prefix(prefix + "gate.") : !family_.has(kSquaredReluOnly);
    if (gated) found.gate = read("gate", biases.gate_bias);
    matrices_.find(prefix + "down_proj");  // empty, so that transformers alone refuses the folder
    return found;
}

std::vector<std::string> ExpertReader::read_routed(const std::string& block, LayerWeights& layer) {
    const auto deliver = [&](Matrices found) {
        layer.gate = std::move(found.gate);
        layer.up = std::move(found.up);
        layer.down = std::move(found.down);
    };
    const std::string experts = block + "experts.";
    if (config_.quantization.method == kOwnMethod) {
        deliver(read_saved(experts, layer.experts));
        return {experts};
    }
    if (const FusedNames* names = fused_names_under(block)) {
        deliver(read_fused(block, *names, count_in(block + names->down), config_.expert_width));
        if (family_.has(kBiased)) read_fused_biases(block, *names, layer.up.shape, layer.experts);
        return {experts, block + names->gate_up, block + names->down};
    }
    const MatrixNames* of_each = names_under(experts + "0.");
    for (const char* stack : kStacks) {
        const MatrixNames* names = of_each == nullptr ? names_under(block + stack) : nullptr;
        if (names == nullptr) continue;
        deliver(read_stacked(block + stack, *names, layer.experts));
        return {experts, concat(block, stack, names->gate), concat(block, stack, names->up),
                concat(block, stack, names->down)};
    }
    if (of_each == nullptr) of_each = names_under(experts + "1.");
    if (of_each == nullptr && &family_ == &kUnknownFamily)
        config_.file.refuse("has experts under names that moeq does not know, in ", quote(block));
    if (family_.has(kBiased)) matrices_.take_codes(block + kFusedNames[0].gate_up);
    deliver(read_each(experts, of_each != nullptr ? *of_each : kMatrixNames[0]));
    return {experts};
}

std::optional<SharedExpert> ExpertReader::read_shared(const std::string& prefix, bool required) {
    const FusedNames* fused = fused_names_under(prefix);
    const MatrixNames* names = names_under(prefix);
    if (fused == nullptr && names == nullptr && !required) return std::nullopt;
    const auto read_one = [&](const char* name, int64_t rows, int64_t cols) {
        return matrices_.read(concat(prefix, name, ".weight"), 0, rows, cols);
    };
    const Matrices found =
        fused != nullptr ? read_fused(prefix, *fused, 0, config_.hidden)
                         : read_apart(prefix, names != nullptr ? *names : kMatrixNames[0], config_.hidden, read_one);
    return SharedExpert{found.gate, found.up, found.down};
}

}  // namespace moeq::hf
