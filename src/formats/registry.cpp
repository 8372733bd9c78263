#include "formats/registry.hpp"

#include <algorithm>
#include <array>

#include "formats/list.hpp"
#include "moeq/format.hpp"
#include "support/names.hpp"

namespace moeq {
namespace {

template <class F>
void decode_row(const uint8_t* row, int64_t cols, float* __restrict out) {
    for (; cols > 0; cols -= F::kBlockCols, row += F::kBlockBytes, out += F::kBlockCols) {
        const int count = F::kInteger ? F::kBlockCols : static_cast<int>(std::min<int64_t>(cols, F::kBlockCols));
        for (int col = 0; col < count; ++col) out[col] = F::reference(row, col);
    }
}

template <class... F>
constexpr std::array<FormatInfo, sizeof...(F)> describe(format::List<F...> /*list*/) {
    return {{{F::kName, F::kGgufType, F::kInteger, F::kBlockScales, F::kBlockCols, F::kBlockBytes, F::kFields,
              decode_row<F>}...}};
}

constexpr auto kFormats = describe(format::All{});

}  // namespace

int FormatInfo::index() const { return static_cast<int>(this - kFormats.data()); }

Format::Format() : Format(format::F32::kName) {}

Format::Format(std::string_view name) : info_(&find_named(kFormats, name, "format")) {}

std::optional<Format> Format::from_gguf_type(int type) {
    for (const FormatInfo& info : kFormats) {
        if (Format(info).gguf_type() == type) return Format(info);
    }
    return std::nullopt;
}

const char* Format::name() const { return info_->name; }

int Format::block_cols() const { return info_->integer ? info_->block_cols : 1; }

int Format::block_bytes() const { return info_->integer ? info_->block_bytes : info_->block_bytes / info_->block_cols; }

int64_t Format::row_bytes(int64_t cols) const {
    int64_t bytes = 0;
    require(cols >= 0 && cols % block_cols() == 0, name(), " needs a multiple of ", block_cols(), " columns, not ",
            cols);
    require(!__builtin_mul_overflow(cols / block_cols(), block_bytes(), &bytes), cols, " columns are too many");
    return bytes;
}

std::optional<int> Format::gguf_type() const {
    return info_->gguf_type == format::kNotInGguf ? std::nullopt : std::optional(info_->gguf_type);
}

bool Format::has_block_scales() const { return info_->block_scales; }

std::vector<Format> formats() { return {kFormats.begin(), kFormats.end()}; }

}  // namespace moeq
