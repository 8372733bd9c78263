#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "checkpoint/mapped_file.hpp"

namespace moeq::hf {

using Json = nlohmann::json;

/// A JSON object from part of a file, or from all of it.
Json parse_object(const MappedFile& file, std::span<const std::byte> text);
inline Json parse_object(const MappedFile& file) { return parse_object(file, file.bytes()); }

struct Tensor {
    std::string_view name;
    const MappedFile* file;
    std::string dtype;  ///< As safetensors spells it: "BF16", "F8_E4M3".
    std::vector<int64_t> shape;
    std::span<const std::byte> data;

    template <class... Parts>
    [[noreturn]] void reject(const Parts&... message) const {
        file->reject("tensor ", quote(name), " ", message...);
    }
    template <class... Parts>
    [[noreturn]] void refuse(const Parts&... message) const {
        file->refuse("tensor ", quote(name), " ", message...);
    }
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

/// The shards that a folder's index names, or else all its safetensors files.
std::vector<MappedFile> open_shards(const std::filesystem::path& folder);

/// Checked: every tensor lies inside its file, apart from the others, and has the size of its shape. They point to
/// `shards`.
Tensors list_tensors(const std::vector<MappedFile>& shards);

/// "[2, 3]"
std::string spell(const std::vector<int64_t>& shape);

}  // namespace moeq::hf
