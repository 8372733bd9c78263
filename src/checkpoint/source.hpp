#pragma once

// What GGUF files and Hugging Face folders have in common.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/families.hpp"
#include "checkpoint/mapped_file.hpp"
#include "moeq/checkpoint.hpp"

namespace moeq {

/// How much of a layer to read. With `headers`, shapes and types are checked, and small tables are left empty.
enum class Depth { headers, whole };

using Scope = Checkpoint::Scope;

class LayerSource {
  public:
    virtual ~LayerSource() = default;
    virtual LayerWeights read(int number, Depth depth) const = 0;
    virtual std::vector<std::string> tensor_names() const = 0;
    /// Nothing if there is none of that name.
    virtual std::optional<Weights> tensor(const std::string& name) const = 0;
    /// Null likewise.
    virtual const MappedFile* file_of(const std::string& name) const = 0;

    Scope scope = Scope::layers;
    const Family* family = nullptr;
    std::string architecture;
    /// Of tensors' names, up to a layer's number.
    std::string prefix;
    std::vector<MappedFile> files;
    /// Of the blocks that have experts, ascending.
    std::vector<int> numbers;
};

/// The owner of a layer's views: the files, and the small tables that had to be converted.
class Keeper {
  public:
    Keeper(const LayerSource& source, Depth depth);

    std::shared_ptr<const void> owner() const { return parts_; }
    bool reads_data() const { return depth_ == Depth::whole; }

    template <class T>
    std::span<const T> keep(std::vector<T> values) const {
        const auto kept = std::make_shared<const std::vector<T>>(std::move(values));
        hold(kept);
        return *kept;
    }
    void hold(std::shared_ptr<const void> part) const { parts_->push_back(std::move(part)); }
    /// Every value of a small tensor, or with `Depth::headers` as many zeros.
    std::span<const float> keep_decoded(const Weights& tensor) const;
    /// Likewise, but then none.
    std::vector<float> decode(const Weights& tensor) const;

  private:
    std::shared_ptr<std::vector<std::shared_ptr<const void>>> parts_;
    Depth depth_;
};

/// The row of that name. If there is none, it is `kUnknownFamily` or an error, as the scope allows.
const Family& find_family(std::span<const Family> families, std::string_view name, Scope scope, const MappedFile& file,
                          const char* key);

/// Kimi K3's activation. An `up_limit` of 0 is none.
Activation situ(float gate_limit, float up_limit);

/// Gemma 4 scales its router's input by these and by one over the root of their count, which is done here, once.
Weights with_column_scales(const Weights& router, std::span<const float> scales, const Keeper& keeper);

bool normalizes(Norm norm, std::optional<bool> key);

/// Clamps the gate and up values to `limit` as the family does. 0 is no limit.
Activation with_limit(Activation activation, const Family& family, float limit);

/// The gate (0) or the up (1) rows of a matrix that holds both: in turns, or one half after the other.
Weights half_of(const Weights& fused, int which, bool in_turns);

/// Runs `check`, and blames the file for a bad argument.
template <class Check>
void blame(const MappedFile& file, std::string_view what, Check check) {
    try {
        check();
    } catch (const Error& error) {
        if (error.status() != Status::invalid_argument) throw;
        file.reject(what, ": ", error.what());
    }
}

}  // namespace moeq
