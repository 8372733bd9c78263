#include "formats/registry.hpp"

#include <algorithm>
#include <array>

#include "formats/list.hpp"
#include "formats/side_scales.hpp"
#include "moeq/format.hpp"
#include "support/names.hpp"

namespace moeq {
namespace {

template <class F>
void decode_row(const uint8_t* row, int64_t cols, float* __restrict out) {
    for (; cols > 0; cols -= F::kBlockCols, row += F::kBlockBytes, out += F::kBlockCols) {
        const int count = F::kUnitCols == 0 ? F::kBlockCols : static_cast<int>(std::min<int64_t>(cols, F::kBlockCols));
        for (int col = 0; col < count; ++col) out[col] = F::reference(row, col);
    }
}

template <class F>
void narrow(const uint8_t* wide, int64_t blocks, uint8_t* out) {
    struct Inverse {
        uint16_t index_of[1 << 16] = {};
        Inverse() {
            for (uint16_t index = 0; const uint16_t entry : F::Source::kEntries) index_of[entry] = index++;
        }
    };
    static const Inverse kInverse;
    for (int64_t i = 0; i < blocks; ++i)
        F::narrow(wide + i * F::kBlockBytes, kInverse.index_of, out + i * F::Source::kBlockBytes);
}

template <class F>
constexpr FormatInfo describe_one() {
    FormatInfo info{};
    info.name = F::kName;
    info.gguf_type = F::kGgufType;
    info.listed = F::kListed;
    info.side_scales = F::kSideScales;
    info.kernels_take_scales = F::kSideFactor != 0;
    info.block_cols = F::kBlockCols;
    info.block_bytes = F::kBlockBytes;
    info.unit_cols = F::kUnitCols != 0 ? F::kUnitCols : F::kBlockCols;
    info.fields = F::kFields;
    info.large_codebook = F::kLargeCodebook;
    if constexpr (F::kWidened) {
        info.narrow = narrow<F>;
    } else {
        info.decode_row = decode_row<F>;
    }
    if constexpr (!F::kInteger) {
        info.encode_value = F::encode;
    } else if constexpr (requires { F::kEncoding; }) {
        info.encoding = &F::kEncoding;
        info.encode_unit = F::encode;
    }
    return info;
}

template <class... F>
constexpr std::array<FormatInfo, sizeof...(F)> describe(format::List<F...> /*list*/) {
    return {describe_one<F>()...};
}

constexpr auto kFormats = describe(format::AllOnCpu{});
/// Variants come last.
constexpr std::span kListed(kFormats.begin(), std::ranges::count(kFormats, true, &FormatInfo::listed));

template <class Wanted, class... F>
const FormatInfo& info_of(format::List<F...> /*list*/) {
    constexpr bool kMatches[] = {std::is_same_v<F, Wanted>...};
    return kFormats[std::ranges::find(kMatches, true) - kMatches];
}

}  // namespace

int FormatInfo::index() const { return static_cast<int>(this - kFormats.data()); }

const FormatInfo* FormatInfo::widened() const {
    for (const FormatInfo& variant : std::span(kFormats).subspan(format::All::kSize)) {
        if (std::string_view(variant.name) == name) return &variant;
    }
    return nullptr;
}

const FormatInfo& kernel_format(const Weights& weights) {
    constexpr format::All kAll;
    if (&weights.format.info() != &info_of<format::Int4>(kAll)) return weights.format.info();
    if (!has_scales_by_step(weights)) return info_of<format::Int4ByColumn>(kAll);
    const bool centred = weights.zero_points.empty() && weights.biases.empty();
    return centred ? weights.format.info() : info_of<format::Int4WithZeros>(kAll);
}

Format::Format() : Format(format::F32::kName) {}

/// Files are named for the mix of formats in them, such as Q4_K_M or UD-Q4_K_XL.
static void refuse_mix(std::string_view name) {
    constexpr Named<const char*> kMixes[] = {
        {"iq2_m", "iq2_s"}, {"iq3_xs", "iq3_s"}, {"iq3_m", "iq3_s"}, {"mxfp4_moe", "mxfp4"}};
    std::string mix = lower_case(name);
    if (mix.starts_with("ud-")) mix.erase(0, 3);
    std::string main = mix.size() > 5 && mix.compare(2, 3, "_k_") == 0 ? mix.substr(0, 4) : "";
    for (const auto& [other, format] : kMixes) main = mix == other ? format : main;
    const auto is_main = [&](const FormatInfo& info) { return info.name == main; };
    require(std::ranges::none_of(kListed, is_main), quote(name), " is a mix of formats, not a format. Did you mean ",
            quote(main), "?");
}

static const FormatInfo& info_named(std::string_view name) {
    const auto is_it = [&](const FormatInfo& info) { return same_name(info.name, name); };
    if (const auto found = std::ranges::find_if(kListed, is_it); found != std::end(kListed)) return *found;
    refuse_mix(name);
    return find_named(kListed, name, "format");  // for its error
}

Format::Format(std::string_view name) : info_(&info_named(name)) {}

std::optional<Format> Format::from_gguf_type(int type) {
    for (const FormatInfo& info : kListed) {
        if (Format(info).gguf_type() == type) return Format(info);
    }
    return std::nullopt;
}

const char* Format::name() const { return info_->name; }

int Format::block_cols() const { return info_->unit_cols; }

int Format::block_bytes() const { return info_->block_bytes * info_->unit_cols / info_->block_cols; }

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

bool Format::has_block_scales() const { return info_->side_scales.rows != 0; }

std::vector<Format> formats() { return {kListed.begin(), kListed.end()}; }

}  // namespace moeq
