#include "checkpoint/gguf_tensors.hpp"

#include "checkpoint/gguf_types.hpp"
#include "moe/arguments.hpp"

namespace moeq::gguf {
namespace {

Shape shape_of(const Tensor& tensor) { return {tensor.dims[2] * tensor.dims[3], tensor.dims[1], tensor.dims[0]}; }

}  // namespace

Located TensorReader::find(const std::string& name) {
    const auto entry = model_.tensors().find(prefix_ + name);
    if (entry == model_.tensors().end()) model_.shards()[0].mapping().reject("has no tensor ", quote(prefix_ + name));
    ledger_.use(entry->first);
    return entry->second;
}

Weights TensorReader::take(const std::string& name, Shape wanted) {
    const Located found = find(name);
    const MappedFile& file = found.file->mapping();
    const Tensor& tensor = *found.tensor;
    const Shape shape = shape_of(tensor);
    if (wanted.rows == kAny) wanted.rows = std::max<int64_t>(shape.rows, 1);
    if (wanted.cols == kAny) wanted.cols = std::max<int64_t>(shape.cols, 1);
    if (shape != wanted) file.reject("tensor ", quote(tensor.name), " has shape ", shape, ", and must have ", wanted);
    const Type* type = find_type(tensor.type);
    if (type == nullptr) {
        file.refuse("tensor ", quote(tensor.name), " has type ", tensor.type, ", which is not one of ggml's; ",
                    "if ik_llama.cpp or another fork made the file, use one made by llama.cpp");
    }
    const std::optional<Format> format = Format::from_gguf_type(static_cast<int>(type->id));
    if (!format) file.refuse("tensor ", quote(tensor.name), " is ", type->name, ", which moeq cannot run");

    Weights weights{.format = *format, .shape = shape, .data = tensor.data, .owner = keeper_.owner()};
    blame(file, "tensor " + quote(tensor.name), [&] { weights.validate(); });
    if (rotation_.rotates(prefix_ + name)) rotation_.apply(weights, prefix_ + name, keeper_);
    return weights;
}

Weights TensorReader::take_scaled(const std::string& stem, const Shape& wanted) {
    Weights weights = take(stem + ".weight", wanted);
    std::string name = stem + ".scale";
    // Gate and up in one tensor may have theirs under the name of up.
    if (const size_t gate = name.find("gate_up_exps"); gate != name.npos && !has(name)) name.erase(gate, 5);
    if (!has(name)) return weights;
    const int64_t count = shape_of(*find(name).tensor).cols == 1 ? 1 : wanted.experts;
    std::vector<float> factors = floats(name, {1, 1, count});
    if (!factors.empty()) factors.resize(wanted.experts, float{factors[0]});
    weights.expert_scales = keeper_.keep(std::move(factors));
    return weights;
}

std::vector<float> TensorReader::floats(const std::string& name, const Shape& shape, bool required) {
    return required || has(name) ? keeper_.decode(take(name, shape)) : std::vector<float>();
}

Weights TensorReader::take_alone(const std::string& name) {
    constexpr std::string_view kWeight = ".weight";
    const Shape shape = shape_of(*find(name).tensor);
    if (!name.ends_with(kWeight)) return take(name, shape);
    const std::string stem = name.substr(0, name.size() - kWeight.size());
    Weights weights = take_scaled(stem, shape);
    refuse_leftovers(stem + ".", "matrix", stands_beside_matrix);
    return weights;
}

void TensorReader::refuse_leftovers(const std::string& start, const char* module,
                                    const std::function<bool(std::string_view)>& is_exempt) const {
    ledger_.for_each_leftover(model_.tensors(), prefix_ + start, [&](std::string_view name, const Located& found) {
        if (!is_exempt(name)) refuse_tensor(found.file->mapping(), name, module);
    });
}

}  // namespace moeq::gguf
