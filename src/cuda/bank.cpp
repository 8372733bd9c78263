#include "cuda/bank.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace moeq::cuda {
namespace {

/// For each byte of a tile, where the CPU has it, counted from the tile's first block. The second half is for the
/// tile that has rows 16 to 31 of the CPU's panel.
std::vector<uint32_t> tile_sources(const FormatInfo& format, const TileShape& tile) {
    std::vector<uint32_t> sources(2 * tile.bytes);
    for (int row = 0; row < panels::kPanelRows; ++row) {
        for (int block = 0; block < tile.items * tile.blocks_per_item; ++block) {
            int begin = 0;
            for (const format::Field& field : format.fields) {
                const int unit = field.unit_bytes, size = unit * field.count;
                for (int at = 0; at < size; ++at) {
                    const int to = tile.offset(begin * tile.blocks_per_item, size * tile.blocks_per_item,
                                               position_of_row(row % kPanelRows), block / tile.blocks_per_item,
                                               block % tile.blocks_per_item * size + at);
                    const int unit_offset = block * format.block_bytes + begin + at / unit * unit;
                    sources[row / kPanelRows * tile.bytes + to] =
                        unit_offset * panels::kPanelRows + row * unit + at % unit;
                }
                begin += size;
            }
        }
    }
    return sources;
}

using Pieces = std::vector<std::span<const uint8_t>>;

/// An expert's scales, zero points and group index.
std::array<Pieces, 3> side_tables(const Bank& packed, int64_t expert) {
    const std::span<const int32_t> index = packed.scales.group_index(expert);
    return {packed.scales.scales().pieces(expert), packed.scales.zeros().pieces(expert),
            Pieces{{reinterpret_cast<const uint8_t*>(index.data()), index.size_bytes()}}};
}

int64_t bytes_of(const Pieces& pieces) {
    int64_t bytes = 0;
    for (const std::span piece : pieces) bytes += std::ssize(piece);
    return bytes;
}

SideNumbers constant_numbers(float value) { return {.widening = {.least_bits = std::bit_cast<uint32_t>(value)}}; }

Widening widening_of(ScaleType type) {
    switch (type) {
        case ScaleType::f16: return {.shift = 3, .mask = 0x8FFFE000, .factor = 0x1p112F, .limit = 65536};
        case ScaleType::bf16: return {.mask = 0xFFFF0000};
        case ScaleType::e8m0: return {.shift = 1, .mask = 0x7F800000, .least_bits = 0x00400000};
        case ScaleType::e4m3: return {.shift = 4, .mask = 0x87F00000, .factor = 0x1p120F, .limit = 480};
        default: return {.mask = 0xFFFFFFFF};
    }
}

constexpr Widening kOfZeroPoints = {.shift = 8, .mask = 0x00FF0000, .factor = 0x1p127F};

SideNumbers stored_numbers(const Widening& widening, int64_t size, bool by_row) {
    const auto row_bytes = static_cast<uint32_t>(by_row ? size : 0);
    const uint32_t selector = size == 4 ? 0x3210 : (size == 2 ? 0x1000 : 0);
    return {.group_bytes = static_cast<uint32_t>(by_row ? panels::kPanelRows * size : size),
            .row_bytes = row_bytes,
            .selectors = {selector, selector + row_bytes * 0x1111},
            .widening = widening};
}

void set_groups(SideTable& side, int groups, int group_cols) {
    constexpr int kColBits = 25;  // the quotient is exact for columns of this many bits
    side.groups = groups;
    side.group_cols = group_cols;
    side.inverse_shift = kColBits + static_cast<int>(std::bit_width(static_cast<unsigned>(group_cols - 1)));
    side.inverse = static_cast<uint32_t>(ceil_div(int64_t{1} << side.inverse_shift, group_cols));
    side.ahead_bytes = ceil_div(2 * kChunkCols, group_cols) * static_cast<int>(side.scales.group_bytes);
}

}  // namespace

BankLayout::BankLayout(const Bank& packed)
    : format(packed.format),
      kernels(packed.kernels),
      shape(packed.shape),
      tile(kernels->block_cols, kernels->block_bytes),
      panels_(ceil_div(shape.rows, kPanelRows)),
      tiles_per_panel_(ceil_div(shape.cols, tile.cols)),
      tiles_bytes_(panels_ * tiles_per_panel_ * tile.bytes),
      packed_panel_bytes_(packed.panel_bytes),
      packed_bytes_(packed.panels() * packed.panel_bytes) {
    const std::vector<uint32_t> sources = tile_sources(*kernels, tile);
    sources_ = upload(std::as_bytes(std::span(sources)));
    expert_scales_ = upload(std::as_bytes(std::span(packed.expert_scales)));
    side_.scales = constant_numbers(1);
    side_.zeros = constant_numbers(static_cast<float>(format.info().side_scales.usual_zero) / SideNumbers::kZeroFactor);
    set_groups(side_, 1, panels::kWholeRowGroup);
    if (!format.has_block_scales()) return;

    const panels::ScaleLayout& scales = *packed.scales.panel(0, 0).layout;
    side_.type = scales.type;
    const bool has_biases = scales.zero_bytes > 1;
    if (has_biases) side_.bias_by_scale = 0, side_.bias_as_stored = 1;
    side_.scales = stored_numbers(widening_of(scales.type), size_of(scales.type), scales.row_stride != 0);
    const auto tables = side_tables(packed, 0);
    if (bytes_of(tables[1]) != 0) {
        side_.zeros = stored_numbers(has_biases ? side_.scales.widening : kOfZeroPoints, scales.zero_bytes, true);
    }
    int64_t* offsets[] = {&side_.scales.first, &side_.zeros.first, &side_.group_index};
    for (size_t i = 0; i < tables.size(); ++i) {
        *offsets[i] = bytes_of(tables[i]) == 0 ? 0 : tiles_bytes_ + side_bytes_;
        side_bytes_ += round_up(bytes_of(tables[i]), 16);
    }
    set_groups(side_, scales.groups, scales.group_cols);
}

BankView BankLayout::view(const uint8_t* data, int64_t place_bytes) const {
    return {
        data, place_bytes, tiles_per_panel_ * tile.bytes, static_cast<int>(shape.rows), static_cast<int>(shape.cols),
        side_};
}

std::vector<BankLayout::Piece> BankLayout::pieces(const Bank& packed, int64_t expert) {
    std::vector<Piece> all;
    int64_t offset = 0;
    const auto add = [&](const Pieces& table) {
        for (const std::span piece : table) {
            if (!piece.empty()) all.push_back({piece, std::exchange(offset, offset + std::ssize(piece))});
        }
        offset = round_up(offset, 16);
    };
    add(packed.memory.pieces(expert));
    for (const Pieces& table : side_tables(packed, expert)) add(table);
    return all;
}

void BankLayout::retile(const Gpu& gpu, const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride,
                        int64_t count, runtime::Stream stream) const {
    const RetileJob job{.from = from,
                        .from_expert_bytes = from_stride,
                        .from_panel_bytes = packed_panel_bytes_,
                        .to = to,
                        .to_expert_bytes = to_stride,
                        .sources = reinterpret_cast<const uint32_t*>(sources_.get()),
                        .side_bytes = side_bytes_,
                        .tile_bytes = tile.bytes,
                        .tiles_per_panel = static_cast<int>(tiles_per_panel_),
                        .panels = static_cast<int>(panels_)};
    const int64_t words = tiles_per_panel_ * tile.bytes / 4;
    gpu.launch(retile_kernel(), job, count * panels_, words < 4096 ? 64 : 256, 0, stream);
}

std::vector<uint8_t> BankLayout::download(const uint8_t* place) const {
    std::vector<uint8_t> tiles(tiles_bytes_);
    runtime::copy(tiles.data(), place, tiles.size(), nullptr);
    runtime::wait_for(runtime::Stream{});
    const std::vector<uint32_t> sources = tile_sources(*kernels, tile);
    std::vector<uint8_t> packed(packed_bytes_);
    for (int64_t index = 0; index < panels_ * tiles_per_panel_; ++index) {
        const int64_t panel = index / tiles_per_panel_;
        for (int at = 0; at < tile.bytes; ++at) {
            const int64_t source = index % tiles_per_panel_ * 2 * tile.bytes + sources[panel % 2 * tile.bytes + at];
            if (source < packed_panel_bytes_)
                packed[panel / 2 * packed_panel_bytes_ + source] = tiles[index * tile.bytes + at];
        }
    }
    return packed;
}

void load_experts(const Gpu& gpu, Uploader& uploader, std::span<const Part> parts, std::span<const Move> moves,
                  uint8_t* places, int64_t place_bytes) {
    constexpr int64_t kLandingBytes = 32 << 20;
    if (moves.empty()) return;
    for (const Part& part : parts) {
        const int64_t sent = part.layout.sent_bytes();
        const int64_t most = std::clamp<int64_t>(kLandingBytes / sent, 1, std::ssize(moves));
        const runtime::Memory landing = runtime::allocate(most * sent, "loading weights");
        for (int64_t first = 0, count = 0; first < std::ssize(moves); first += count) {
            // As many as go to consecutive places.
            for (count = 0; count < std::min(most, std::ssize(moves) - first) &&
                            moves[first + count].place == moves[first].place + count;
                 ++count) {
                BankLayout::send(uploader, part.packed, moves[first + count].expert, landing.get() + count * sent);
            }
            uploader.flush();
            part.layout.retile(gpu, landing.get(), sent, places + moves[first].place * place_bytes + part.offset,
                               place_bytes, count, uploader.stream());
        }
        runtime::wait_for(uploader.stream());
    }
}

Resident::Resident(std::shared_ptr<gpu::Device> device, Gpu& gpu, Uploader& uploader, const Bank& packed)
    : device_(std::move(device)), gpu_(gpu), layout_(packed), memory_(runtime::allocate(Resident::bytes(), "weights")) {
    std::vector<Move> moves(packed.shape.experts);
    for (int64_t e = 0; e < packed.shape.experts; ++e) moves[e] = {e, e};
    const Part whole{layout_, packed, 0};
    load_experts(gpu, uploader, {&whole, 1}, moves, memory_.get(), layout_.place_bytes());
}

std::vector<uint8_t> Resident::download(int64_t expert) const {
    const runtime::UseDevice current(gpu_.index);
    return layout_.download(view(expert).data);
}

void Resident::dequantize(int64_t expert, const Matrix& out, void* stream) const {
    const runtime::UseDevice current(gpu_.index);
    const float* scales = layout_.expert_scales();
    const DequantizeJob job{view(expert), layout_.kernels->index(), scales != nullptr ? scales + expert : nullptr, out};
    gpu_.launch(dequantize_kernel(), job, ceil_div(out.rows, kFloatTile) * ceil_div(out.cols, kChunkCols),
                kFloatThreads, kFloatSharedBytes, stream);
}

}  // namespace moeq::cuda
