#include "checkpoint/gguf_layers.hpp"

#include <charconv>
#include <set>

#include "checkpoint/gguf_types.hpp"
#include "moe/arguments.hpp"
#include "support/names.hpp"

namespace moeq::gguf {
namespace {

constexpr int64_t kMaxBlocks = 1 << 16;

template <class... Parts>
[[noreturn]] void refuse(const File& file, const Parts&... message) {
    fail(Status::unsupported, printable(file.mapping().path().native()), ": ", message...);
}

const Family& find_family(const File& file) {
    const std::optional<std::string_view> name = file.string("general.architecture");
    if (!name) file.mapping().reject("has no general.architecture");
    for (const Family& family : kFamilies) {
        if (*name == family.name) return family;
    }
    refuse(file, "architecture ", quote(*name), " is not one of ", list_names(kFamilies));
}

std::string block_prefix(int64_t number) { return concat("blk.", number, "."); }

}  // namespace

/// Collects the tensors of one block.
class Layers::Reader {
  public:
    Reader(const Layers& layers, int number) : layers_(layers), prefix_(block_prefix(number)) {}

    LayerWeights read() {
        const int64_t experts = layers_.experts_;
        const int64_t hidden = layers_.hidden_;
        LayerWeights layer;
        layer.routing = {layers_.top_k_, layers_.family_->scoring, layers_.family_->normalize};
        layer.router = take("ffn_gate_inp.weight", {1, experts, hidden});
        layer.down = take_bank("ffn_down", {experts, hidden, kAny});
        const Shape up_shape{experts, layer.down.shape.cols, hidden};
        if (has("ffn_gate_up_exps.weight")) {
            Weights both = take_bank("ffn_gate_up", {experts, 2 * up_shape.rows, hidden});
            both.expert_stride = std::ssize(both.expert(0));
            both.shape = up_shape;
            layer.gate = layer.up = both;
            layer.up.data = both.data.subspan(both.expert_stride / 2);
        } else {
            layer.gate = take_bank("ffn_gate", up_shape);
            layer.up = take_bank("ffn_up", up_shape);
        }
        refuse_leftovers();
        return layer;
    }

  private:
    bool has(const std::string& name) const { return layers_.model_.tensors().contains(prefix_ + name); }

    Weights take(const std::string& name, Shape wanted) {
        const auto entry = layers_.model_.tensors().find(prefix_ + name);
        if (entry == layers_.model_.tensors().end()) {
            layers_.model_.shards()[0].mapping().reject("has no tensor ", quote(prefix_ + name));
        }
        const auto [file, tensor] = entry->second;
        taken_.insert(tensor->name);

        const Shape shape{tensor->dims[2] * tensor->dims[3], tensor->dims[1], tensor->dims[0]};
        if (wanted.cols == kAny) wanted.cols = std::max<int64_t>(shape.cols, 1);
        if (shape != wanted) {
            file->mapping().reject("tensor ", quote(tensor->name), " has shape ", shape, ", and must have ", wanted);
        }
        const Type* type = find_type(tensor->type);
        if (type == nullptr) {
            refuse(*file, "tensor ", quote(tensor->name), " has type ", tensor->type, ", which is not one of ggml's; ",
                   "if ik_llama.cpp or another fork made the file, use one made by llama.cpp");
        }
        const std::optional<Format> format = Format::from_gguf_type(static_cast<int>(type->id));
        if (!format) refuse(*file, "tensor ", quote(tensor->name), " is ", type->name, ", which moeq cannot run");

        Weights weights{.format = *format, .shape = shape, .data = tensor->data, .owner = file->mapping().owner()};
        try {
            weights.validate();
        } catch (const Error& error) {
            file->mapping().reject("tensor ", quote(tensor->name), ": ", error.what());
        }
        return weights;
    }

    /// One tensor for all experts or, in the first Mixtral files, one for each.
    Weights take_bank(const std::string& stem, const Shape& wanted) {
        if (!has(stem + ".0.weight")) return take(stem + "_exps.weight", wanted);
        Weights bank = take(stem + ".0.weight", {1, wanted.rows, wanted.cols});
        auto owners = std::make_shared<std::vector<std::shared_ptr<const void>>>();
        for (int64_t e = 0; e < wanted.experts; ++e) {
            const std::string name = concat(stem, ".", e, ".weight");
            const Weights one = take(name, bank.shape);
            if (one.format != bank.format) {
                refuse(layers_.model_.shards()[0], "tensor ", quote(prefix_ + name), " is ", one.format.name(),
                       ", and the first expert's is ", bank.format.name());
            }
            bank.expert_data.push_back(one.data);
            owners->push_back(one.owner);
        }
        bank.shape.experts = wanted.experts;
        bank.data = {};
        bank.owner = owners;
        return bank;
    }

    /// A bias, a scale or a shared expert that went unread would make the output wrong.
    void refuse_leftovers() const {
        const auto& tensors = layers_.model_.tensors();
        for (auto at = tensors.lower_bound(prefix_); at != tensors.end() && at->first.starts_with(prefix_); ++at) {
            const std::string_view name = at->first.substr(prefix_.size());
            const bool in_moe = name.starts_with("exp_") || (name.starts_with("ffn_") && !name.starts_with("ffn_norm"));
            if (in_moe && !taken_.contains(at->first)) {
                refuse(*at->second.file, "tensor ", quote(at->first), " is part of the layer, and moeq cannot use it");
            }
        }
    }

    const Layers& layers_;
    std::string prefix_;
    std::set<std::string_view> taken_;
};

Layers::Layers(const Model& model) : model_(model), family_(&find_family(model.shards()[0])) {
    const File& file = model.shards()[0];
    const auto setting = [&](const char* name) { return file.integer(concat(family_->name, ".", name)); };
    const auto count = [&](const char* name, int64_t most) {
        const std::optional<int64_t> value = setting(name);
        if (!value) file.mapping().reject("has no ", family_->name, ".", name);
        if (*value < 1 || *value > most) {
            file.mapping().reject(family_->name, ".", name, " is ", *value, ", and must be from 1 to ", most);
        }
        return *value;
    };
    if (setting("expert_count").value_or(0) == 0) file.mapping().reject("is a dense model: it has no expert_count");
    if (setting("expert_group_count") > 1) refuse(file, family_->name, " with expert groups is not supported");
    hidden_ = count("embedding_length", INT32_MAX);
    experts_ = count("expert_count", INT32_MAX);
    top_k_ = static_cast<int>(count("expert_used_count", std::min<int64_t>(experts_, kMaxTopK)));

    const int64_t blocks = count("block_count", kMaxBlocks);
    for (int number = 0; number < blocks; ++number) {
        const auto has = [&](const char* name) { return model.tensors().contains(block_prefix(number) + name); };
        if (has("ffn_gate_inp.weight") || has("ffn_down_exps.weight")) numbers_.push_back(number);
    }
    for (const auto& [name, located] : model.tensors()) {
        int64_t number = 0;
        if (name.starts_with("blk.")) std::from_chars(name.data() + 4, name.data() + name.size(), number);
        if (number >= blocks) located.file->mapping().reject("tensor ", quote(name), " is past block_count, ", blocks);
    }
    if (numbers_.empty()) file.mapping().reject("has no expert tensors");
}

LayerWeights Layers::read(int number) const { return Reader(*this, number).read(); }

}  // namespace moeq::gguf
