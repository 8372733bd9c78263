#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moeq/export.h"

namespace moeq {

struct FormatInfo;

/// How weights are stored: a row is a whole number of blocks.
class MOEQ_API Format {
  public:
    /// F32.
    Format();
    /// By name, in any letter case: "q4_k", "mxfp4". Throws for an unknown one.
    Format(std::string_view name);
    Format(const std::string& name) : Format(std::string_view(name)) {}
    Format(const char* name) : Format(std::string_view(name != nullptr ? name : "")) {}
    /// The format with this `ggml_type` number, if moeq has it.
    static std::optional<Format> from_gguf_type(int type);

    /// Lower case, null-terminated, and valid for ever.
    const char* name() const;
    int block_cols() const;
    int block_bytes() const;
    /// Throws unless `cols` is a multiple of `block_cols()`.
    int64_t row_bytes(int64_t cols) const;
    std::optional<int> gguf_type() const;
    /// Whether `Weights::scales` must hold a scale for each `Weights::block`.
    bool has_block_scales() const;

    friend bool operator==(Format, Format) = default;

    /// Internal.
    explicit Format(const FormatInfo& info) : info_(&info) {}
    const FormatInfo& info() const { return *info_; }

  private:
    const FormatInfo* info_;
};

MOEQ_API std::vector<Format> formats();

}  // namespace moeq
