#include "cuda/projection.hpp"

#include <algorithm>
#include <cmath>

#include "quantize/rounding.hpp"
#include "support/errors.hpp"

namespace moeq::cuda {
namespace {

FormatKernels find_kernels(const FormatInfo& format) {
    static_assert(kFormatParts == 4);
    for (const auto part : {format_kernels_in_part<0>, format_kernels_in_part<1>, format_kernels_in_part<2>}) {
        if (const FormatKernels kernels = part(format.index()); kernels.matvec != nullptr) return kernels;
    }
    return format_kernels_in_part<3>(format.index());
}

/// Whether this GPU's tensor cores take the weights as they are, with their scales, and tokens of this precision.
bool runs_natively(const Gpu& gpu, const BankLayout& layout, Held native, Precision precision) {
    const SideTable& side = layout.side();
    if (native == Held::fp8)
        return precision == Precision::fp8 && gpu.architecture >= 89 && side.group_cols % kChunkCols == 0;
    return native != Held::bf16 && precision == (native == Held::mxfp4 ? Precision::mxfp4 : Precision::nvfp4) &&
           gpu.architecture / 10 == 12 &&
           (side.scales.first == 0 || side.type == activation_format(precision).scale_type);
}

/// The number of splits that ends soonest, when `pieces` of work share `blocks`.
int choose_splits(int64_t pieces, int blocks, int tiles, int most, double tiles_per_piece_overhead) {
    int best = 1;
    double least = INFINITY;
    for (int splits = 1; splits <= std::min(most, tiles); ++splits) {
        const int each = ceil_div(tiles, splits);
        const double time = static_cast<double>(ceil_div(pieces * splits, blocks)) * (each + tiles_per_piece_overhead);
        if (ceil_div(tiles, each) != splits || time >= 0.85 * least) continue;
        best = splits;
        least = time;
    }
    return best;
}

}  // namespace

Projection::Projection(const Gpu& gpu, const BankLayout& layout, std::span<const float> bias, const Choices& choices)
    : gpu_(&gpu),
      layout_(&layout),
      kernels_(find_kernels(*layout.kernels)),
      bias_(upload(std::as_bytes(bias))),
      precision_(choices.precision),
      family_(choices.kernel),
      batch_invariant_(choices.batch_invariant) {
    for (const GemmKernel& kernel :
         {kernels_.gemms[0], kernels_.gemms[1], kernels_.gemms[2], kernels_.int8_gemm, kernels_.native_gemm}) {
        if (kernel.function != nullptr)
            runtime::allow_shared_bytes(runtime::erase(kernel.function), gpu.properties.shared_bytes_per_block);
    }
    if (precision_ == Precision::f32 || precision_ == Precision::f16) {
        hold_in({});  // bf16 has fewer digits than these
    } else if (runs_natively(gpu, layout, kernels_.native, precision_)) {
        hold_in({kernels_.native});
    } else if (kernels_.integer_matvec && precision_ == Precision::int8) {
        hold_in({Held::int8});
    } else if (kernels_.integer_matvec && precision_ == Precision::automatic) {
        hold_in({Held::bf16, Held::int8});
    } else {
        hold_in({Held::bf16});
    }
}

void Projection::hold_in(std::initializer_list<Held> wanted) {
    const auto is_allowed = [&](Held held) {
        return (gpu_->architecture < 90 || gpu_->features.bulk_copies) &&
               (gpu_->architecture != 90 || gpu_->features.wgmma || held == Held::int8);
    };
    const auto* found = std::ranges::find_if(wanted, is_allowed);
    held_ = found != wanted.end() ? *found : Held::f32;
    const bool is_only_held = precision_ <= Precision::int8 || (precision_ == Precision::bf16 && held_ == Held::bf16);
    rounding_ = held_ == Held::int8 ? Precision::int8 : (is_only_held ? Precision::f32 : precision_);
}

bool Projection::holds_like(const Projection& other) const {
    return held_ == other.held_ && (held_ < Held::mxfp4 || kernels_.nibble_distance == other.kernels_.nibble_distance);
}

void Projection::agree_with(Projection& other) {
    if (holds_like(other)) return;
    hold_in({Held::bf16});
    other.hold_in({Held::bf16});
}

Finish Projection::finish() const {
    return {layout_->expert_scales(), reinterpret_cast<const float*>(bias_.get()), static_cast<int>(shape().rows)};
}

bool Projection::can_feed(const Projection& next, const Tiling& tiling) const {
    if (!gemm_activates(held_) || next.held_ != held_ || tiling.splits != 1) return false;
    if (held_ == Held::bf16) return next.rounding_ == Precision::f32;
    return tiling.warps * kPanelRows % activation_format(next.rounding_).block_cols == 0;
}

bool Projection::wants_matvec(const Load& load) const {
    const bool unrounded = precision_ == Precision::f32 || precision_ == Precision::bf16;
    if (precision_ > Precision::int8 && (kernels_.integer_matvec || !unrounded)) return false;
    if (family_ != Kernel::automatic || batch_invariant_) return family_ == Kernel::matvec;
    // It reads a matrix once for each slot, which is cheaper than a plan while few slots share one, or all is small.
    constexpr int64_t kCheapBytes = 16 << 20;
    return load.slots <= load.experts || load.slots * layout_->place_bytes() <= kCheapBytes;
}

int Projection::longest_run(const Load& load) const {
    const bool has_room = gpu_->properties.shared_bytes_per_block >= 160 << 10;
    const int limit =
        held_ == Held::f32 ? kFloatTile : (held_ == Held::int8 || !has_room ? kLongestInt8Run : kLongestRun);
    const int wanted = gpu_->probe.tile_tokens;
    require(gpu_->probe.tile_rows == 0, "on CUDA a tile's rows follow from its tokens");
    require(wanted == 0 || ((wanted == kShortestRun || wanted == 64 || wanted == kLongestRun) && wanted <= limit),
            "a CUDA tile has 32, 64 or 128 tokens, and this one at most ", limit);
    if (wanted != 0) return wanted;
    // What nearly all experts stay under if routing is even.
    const double mean = static_cast<double>(load.slots) / static_cast<double>(load.experts);
    const double most = load.experts == 1 ? mean : mean + std::sqrt(mean);
    if (most <= kShortestRun && held_ <= Held::int8) return kShortestRun;
    return std::min(limit, most <= 64 ? 64 : kLongestRun);
}

int Projection::longest_run(std::span<const Projection> all, const Load& load) {
    int least = kLongestRun;
    for (const Projection& one : all) least = std::min(least, one.longest_run(load));
    return least;
}

const GemmKernel& Projection::gemm_for(int longest_run) const {
    if (held_ == Held::bf16) return kernels_.gemms[longest_run / 64];
    return held_ == Held::int8 ? kernels_.int8_gemm : kernels_.native_gemm;
}

Tiling Projection::tiling(const Load& load, int longest_run, int banks) const {
    const runtime::Properties& gpu = gpu_->properties;
    const TileShape& tile = layout_->tile;
    Tiling tiling{};
    tiling.kernel = f32_gemm_kernel();
    tiling.warps = kFloatThreads / kWarpLanes;
    tiling.shared_bytes = kFloatSharedBytes;
    int blocks_per_processor = 4;
    if (held_ != Held::f32) {
        const GemmKernel& kernel = gemm_for(longest_run);
        tiling.kernel = kernel.function;
        // Eight warps share a copy of the tokens, or four where that lets more of them run.
        tiling.warps = kernel.most_warps % 8 == 0 ? 8 : 4;
        blocks_per_processor = kernel.most_warps / tiling.warps;
        tiling.token_stages = longest_run == kShortestRun ? 4 : 3;
        const int stage_bytes = kPanelsPerWarp * tile.bytes;
        const int token_bytes = longest_run * (token_shape(held_).code_bytes + token_shape(held_).scale_bytes);
        for (;;) {
            constexpr int kReservedBytes = 1024;  // by the driver, for each block
            const int room = std::min(gpu.shared_bytes_per_block,
                                      gpu.shared_bytes_per_processor / blocks_per_processor - kReservedBytes);
            const int fixed =
                kGemmControlBytes + tiling.token_stages * token_bytes + tiling.warps * gemm_room_bytes(held_);
            tiling.weight_stages = std::min((room - fixed) / (tiling.warps * stage_bytes), kMostWeightStages);
            tiling.shared_bytes = fixed + tiling.weight_stages * tiling.warps * stage_bytes;
            if (tiling.weight_stages >= 2) break;
            if (tiling.token_stages > 2) {
                --tiling.token_stages;
            } else if (blocks_per_processor > 1) {
                --blocks_per_processor;
            } else {
                tiling.warps = tiling.warps > 4 ? tiling.warps - 4 : tiling.warps / 2;  // only where there is no wgmma
            }
        }
    }
    // An activation fills the last chunk of its tokens with zeros.
    const int64_t rows = banks == 2 ? round_up(shape().rows, kChunkCols) : shape().rows;
    const int block_rows = held_ == Held::f32 ? kFloatTile : tiling.warps * kPanelRows * kPanelsPerWarp / banks;
    tiling.row_blocks = static_cast<int>(ceil_div(rows, block_rows));

    const auto experts = static_cast<double>(load.experts);
    const auto used = static_cast<int64_t>(std::ceil(experts * (1 - std::pow(1 - 1 / experts, load.slots))));
    const int64_t pieces_per_run = tiling.row_blocks;
    const int64_t runs = used * ceil_div(ceil_div(load.slots, used), longest_run);
    const auto tiles = static_cast<int>(ceil_div(shape().cols, tile.cols));
    // Splits add sums to write and to read again, so they are for few rows.
    constexpr int64_t kSplitBytes = 32 << 20;
    const auto most_splits =
        static_cast<int>(std::clamp<int64_t>(kSplitBytes / (4 * load.slots * shape().rows * banks), 1, 16));
    const int blocks = gpu.processors * blocks_per_processor;
    tiling.splits =
        batch_invariant_ ? 1 : choose_splits(runs * pieces_per_run, blocks, tiles, most_splits, 1.0 / tile.chunks);
    tiling.chunks_per_split = ceil_div(tiles, tiling.splits) * tile.chunks;
    const int64_t most_runs = std::min(load.slots, load.experts) + load.slots / longest_run;
    tiling.blocks = static_cast<int>(std::min<int64_t>(blocks, most_runs * pieces_per_run * tiling.splits));
    return tiling;
}

std::string Projection::explain(const Load& load, bool matvec) const {
    const std::string start =
        concat("sm_", gpu_->architecture, matvec ? " matvec " : " gemm ", layout_->format.name(), " x ");
    if (matvec) return start + (kernels_.integer_matvec ? "int8" : "f32");
    const char* holder = held_ == Held::f32 ? "f32" : "bf16";
    const bool native = held_ != Held::f32 && held_ != Held::bf16;
    const std::string type = rounding_ == Precision::f32
                                 ? holder
                                 : concat(precision_name(rounding_), native ? "" : " held in ", native ? "" : holder);
    const std::string missing = gpu_->architecture >= 90 ? gpu_->features.missing() : "";
    return concat(start, type, ", up to ", longest_run(load), " tokens at once", missing.empty() ? "" : ", without ",
                  missing);
}

}  // namespace moeq::cuda
