#pragma once

// Weights that were stored rotated, as PrismML describes them: a matrix's input is multiplied by signs, and then by
// Hadamard matrices. Rows of rotated embeddings decode the same way.

#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "checkpoint/gguf_file.hpp"
#include "checkpoint/source.hpp"

namespace moeq {

class Rotation {
  public:
    static constexpr const char* kManifest = "hadamard_packing.json";

    /// Of no weights.
    Rotation() = default;
    /// From the keys `prism.hadamard.*`, if there are any.
    explicit Rotation(const gguf::File& file);
    /// From the folder's manifest, if it has one.
    explicit Rotation(const std::filesystem::path& folder);

    static bool reads_key(std::string_view key);

    /// Refuses a name for which `exists` is false, since its weights might then be read as they are.
    void check_names(auto exists) const {
        for (const std::string& name : names_) {
            if (file_ && !exists(name)) file_->refuse("rotates ", quote(name), ", and there is no such matrix");
        }
    }
    bool rotates(const std::string& name) const { return names_.contains(name); }
    /// For the weights of a name that it rotates.
    void apply(Weights& weights, const std::string& name, const Keeper& keeper) const;

  private:
    void set_block(int64_t size);
    void add_signs(int64_t width, std::vector<float> signs);

    std::optional<MappedFile> file_;
    std::set<std::string> names_;
    int64_t block_ = 0;
    /// By the number of columns. Empty if they are all 1.
    std::map<int64_t, std::vector<float>> signs_;
    bool regroups_heads_ = false;
};

}  // namespace moeq
