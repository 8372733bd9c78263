#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "checkpoint/mapped_file.hpp"
#include "support/compiler.hpp"

namespace moeq::gguf {

/// Strings and data point into the mapping.
struct Tensor {
    std::string_view name;
    uint32_t type = 0;
    /// Fastest first, and 1 where the file gives none.
    std::array<int64_t, 4> dims = {1, 1, 1, 1};
    uint64_t offset = 0;
    /// Empty if the type is unknown.
    std::span<const std::byte> data;
};

/// How much of a file must be there. With `headers`, no tensor's data may be read.
enum class Extent { headers, whole };

/// One GGUF file, checked: every tensor lies inside it, and ends where the next begins.
class MOEQ_TOOLS_API File {
  public:
    /// The bytes of an array of f32.
    using Reals = std::span<const char>;
    /// An array of booleans, or of 32-bit integers.
    struct Integers {
        const char* bytes;
        uint32_t count, size;
    };
    /// An array of strings, each after its length.
    struct Strings {
        const char* bytes;
        uint64_t count;
    };
    /// Booleans are integers, and other arrays are passed over.
    using Value = std::variant<std::monostate, int64_t, double, std::string_view, Reals, Integers, Strings>;

    explicit File(const std::filesystem::path& path, Extent extent = Extent::whole);

    const MappedFile& mapping() const { return mapping_; }
    const std::vector<Tensor>& tensors() const { return tensors_; }
    const std::map<std::string_view, Value>& metadata() const { return metadata_; }
    int64_t header_bytes() const { return header_bytes_; }
    /// Of a file that is cut short.
    int64_t missing_bytes() const { return missing_bytes_; }
    int64_t entries() const { return std::ssize(metadata_) + std::ssize(tensors_); }

    /// Nothing if the key is absent, and an error if it has another type.
    std::optional<int64_t> integer(std::string_view key) const;
    /// An integer, or element `index` of an array of them. Nothing for anything else.
    std::optional<int64_t> integer_for(std::string_view key, size_t index) const;
    /// Any number, or element `index` of an array of f32.
    std::optional<double> real(std::string_view key, size_t index = 0) const;
    std::optional<std::string_view> string(std::string_view key) const;
    /// Empty if the key is absent.
    std::vector<int64_t> integers(std::string_view key) const;
    std::vector<std::string_view> strings(std::string_view key) const;

  private:
    template <class T>
    std::optional<T> find(std::string_view key, const char* type_name) const;
    void locate_tensors(Extent extent);

    MappedFile mapping_;
    int64_t header_bytes_ = 0;
    int64_t missing_bytes_ = 0;
    std::map<std::string_view, Value> metadata_;
    std::vector<Tensor> tensors_;
};

}  // namespace moeq::gguf
