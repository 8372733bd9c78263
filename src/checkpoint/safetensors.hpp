#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/mapped_file.hpp"

namespace moeq::hf {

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

/// Checked: every tensor lies inside its file, apart from the others, and has the size of its shape. They point to
/// `shards`.
Tensors list_tensors(const std::vector<MappedFile>& shards);

/// "[2, 3]"
std::string spell(const std::vector<int64_t>& shape);

}  // namespace moeq::hf
