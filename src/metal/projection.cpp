#include "metal/projection.hpp"

#include <algorithm>

#include "gpu/device.hpp"
#include "support/errors.hpp"

namespace moeq::metal {
namespace {

static_assert(msl::kLanes == panels::kPanelRows);
static_assert(msl::kBf16 == static_cast<int>(DType::bf16) && msl::kE4m3 == static_cast<int>(ScaleType::e4m3));

constexpr int kTileTokens = 32, kTileRows = 64;
/// With a gate, this many rows of f32 fill the 32 KiB of threadgroup memory.
constexpr int kMostTileRows = 128;

template <class T>
T* copy_into(Carver& carver, std::span<const T> values) {
    T* copy = values.empty() ? nullptr : carver.take<T>(std::ssize(values));
    if (copy != nullptr) std::ranges::copy(values, copy);
    return copy;
}

}  // namespace

Method::Method(const Options& options, const Probe& probe)
    : operand_bytes(options.precision == Precision::f32 ? 4 : 2),
      tile_tokens(probe.tile_tokens != 0 ? probe.tile_tokens : kTileTokens),
      tile_panels((probe.tile_rows != 0 ? probe.tile_rows : kTileRows) / msl::kLanes),
      family(options.kernel == Kernel::automatic && options.batch_invariant ? Kernel::gemm : options.kernel) {
    if (options.precision > Precision::f32 && options.precision != Precision::f16) {
        fail(Status::unsupported, "precision is ", precision_name(options.precision),
             ", and Metal multiplies in f16 or f32");
    }
    require(tile_tokens % msl::kSlice == 0 && tile_tokens <= msl::kMostTileTokens &&
                probe.tile_rows % msl::kLanes == 0 && probe.tile_rows <= kMostTileRows,
            "a Metal tile has a multiple of 8 tokens up to 64, and a multiple of 32 rows up to 128");
}

bool Method::wants_matvec(int64_t slots, int64_t experts) const {
    // It reads a matrix once for each slot, which is cheaper than a plan and padding while few slots share one.
    constexpr int64_t kFewSlots = 4;
    return family == Kernel::automatic ? slots <= std::max(experts, kFewSlots) : family == Kernel::matvec;
}

Projection::Projection(Gpu& gpu, const Bank& bank, std::span<const float> bias, const Method& method)
    : format_(bank.format), format_index_(bank.kernels->index()), shape_(bank.shape) {
    if (bank.resident) {
        fail(Status::invalid_argument, "the weights were packed for ", bank.resident->device().name(), ", not Metal");
    }
    view_.panels = share(gpu, bank.memory);
    view_.panel_bytes = bank.panel_bytes;
    view_.panel_count = static_cast<int>(bank.panels());
    view_.rows = static_cast<int>(shape_.rows);
    view_.cols = static_cast<int>(shape_.cols);
    view_.scales = share(gpu, bank.scales.scales());
    view_.zeros = share(gpu, bank.scales.zeros());
    if (const panels::ScaleLayout* side = bank.scales.panel(0, 0).layout) {
        view_.scale_type = static_cast<int>(side->type);
        view_.scale_rows = side->row_stride == 0 ? 1 : msl::kLanes;
        view_.groups = side->groups;
        view_.group_cols = side->group_cols;
        view_.usual_zero = side->usual_zero;
        view_.zero_bytes = side->zero_bytes;
    }

    const std::span<const int32_t> first_index = bank.scales.group_index(0);
    Memory tables;
    const auto lay_out = [&](Carver carver) {
        view_.exponents = tables.on_gpu(carver.take<int8_t>(shape_.experts * bank.panels() * msl::kLanes));
        view_.expert_scales = tables.on_gpu(copy_into<float>(carver, bank.expert_scales));
        view_.bias = tables.on_gpu(copy_into(carver, bias));
        view_.group_index =
            tables.on_gpu(copy_into<int32_t>(carver, {first_index.data(), first_index.size() * shape_.experts}));
        return carver.used();
    };
    tables = gpu.share(Pages(lay_out(Carver()), "the tables of weights"));
    lay_out(Carver(tables.pages.data()));

    if (method.operand_bytes == 2) {
        const auto turn = gpu.take_turn();
        const runtime::Dispatch measure{.pipeline = gpu.pipeline("measure", {.format = format_index_}),
                                        .job = bytes_of(msl::MeasureJob{view_}),
                                        .reads = buffers_,
                                        .width = bank.panels(),
                                        .height = shape_.experts,
                                        .grid_offset = {},
                                        .threads = msl::kLanes,
                                        .shared_bytes = 16};
        runtime::run(gpu.device(), {&measure, 1}, tables.buffer);
    }
    buffers_.push_back(tables.buffer);
}

const uint8_t* Projection::share(const Gpu& gpu, const panels::PanelArray& array) {
    if (array.empty()) return nullptr;
    const Memory memory = gpu.share(array.in_one_piece());
    buffers_.push_back(memory.buffer);
    return memory.on_gpu(memory.pages.data());
}

std::string Projection::explain(const Method& method, int64_t tokens) const {
    const bool matvec = method.wants_matvec(std::clamp<int64_t>(tokens, 1, 1 << 20) * shape_.experts, shape_.experts);
    return concat(
        matvec ? "metal matvec " : "metal gemm ", format_.name(), " x f", 8 * method.operand_bytes,
        matvec ? ""
               : concat(", tiles of ", method.tile_tokens, " tokens by ", method.tile_panels * msl::kLanes, " rows"));
}

}  // namespace moeq::metal
