#include "weights/scale_table.hpp"

#include <algorithm>
#include <cstring>

#include "formats/side_scales.hpp"

namespace moeq::panels {
namespace {

int copied_rows(const Weights& weights) {
    const FormatInfo& info = weights.format.info();
    const bool may_share = format::may_share_scales(info.block_cols, info.block_bytes);
    return may_share && scale_block(weights).rows % kPanelRows == 0 ? 1 : kPanelRows;
}

/// Writes one row of a panel's [group][row].
template <class Unit>
void copy_row(const uint8_t* from, int64_t col_stride, int64_t groups, int rows, int64_t row, uint8_t* panel) {
    Unit* to = reinterpret_cast<Unit*>(panel) + row;
    for (int64_t group = 0; group < groups; ++group) to[group * rows] = load<Unit>(from + group * col_stride);
}

auto row_copier(int64_t size) {
    return size == 1 ? copy_row<uint8_t> : (size == 2 ? copy_row<uint16_t> : copy_row<uint32_t>);
}

/// Fills each panel from `find(expert, scale row)`, whose groups are `col_stride` apart.
PanelArray copy_table(const Weights& weights, const Workers& workers, int64_t size, int rows, int64_t col_stride,
                      auto find) {
    const ScaleGrid grid(weights);
    const Shape& shape = weights.shape;
    const int64_t panels = ceil_div(shape.rows, kPanelRows);
    const int64_t groups = grid.shape.cols;
    PanelArray table(workers.team, shape.experts, panels, groups * rows * size, "scales");
    table.fill(workers, {0, shape.experts * panels}, [&](int64_t expert, int64_t panel, uint8_t* bytes) {
        const int64_t first_row = panel * kPanelRows;
        for (int64_t r = 0; r < std::min<int64_t>(rows, shape.rows - first_row); ++r) {
            row_copier(size)(find(expert, (first_row + r) / grid.block.rows), col_stride, groups, rows, r, bytes);
        }
    });
    return table;
}

}  // namespace

int64_t ScaleTable::copied_bytes(const Weights& weights) {
    if (!weights.format.has_block_scales()) return 0;
    const ScaleGrid grid(weights);
    const Shape& shape = weights.shape;
    const int64_t groups = shape.experts * ceil_div(shape.rows, kPanelRows) * grid.shape.cols;
    const GroupOffsets offsets(weights);
    return groups * (copied_rows(weights) * size_of(weights.scales.type) +
                     (offsets.data.empty() ? 0 : kPanelRows * offsets.size)) +
           (weights.group_index.empty() ? 0 : 4 * shape.experts * shape.cols);
}

ScaleTable::ScaleTable(const Weights& weights, const Workers& workers, bool copy) : cols_(weights.shape.cols) {
    if (!weights.format.info().kernels_take_scales) return;
    if (!weights.format.has_block_scales()) {
        static constexpr float kOne = 1;
        layout_ = {ScaleType::f32, 0, 0, kWholeRowGroup, 1, 0, 1};
        in_source_.assign(weights.shape.experts, reinterpret_cast<const uint8_t*>(&kOne));
        return;
    }

    const ScaleGrid grid(weights);
    const ScaleType type = weights.scales.type;
    const auto groups = static_cast<int>(grid.shape.cols);
    const int group_cols = groups == 1 ? kWholeRowGroup : static_cast<int>(grid.block.cols);
    const GroupOffsets offsets(weights);
    const auto layout_with = [&](int64_t row_stride, int64_t col_stride) {
        const int usual_zero = weights.format.info().side_scales.usual_zero;
        return ScaleLayout{
            type, row_stride, col_stride, group_cols, groups, usual_zero, static_cast<int>(offsets.size)};
    };
    if (!copy && grid.block.rows == 1) {
        layout_ = layout_with(grid.row_stride, grid.col_stride);
        packed_layout_ = layout_with(size_of(type), kPanelRows * size_of(type));
        panel_stride_ = grid.row_stride * kPanelRows;
        for (int64_t e = 0; e < weights.shape.experts; ++e) in_source_.push_back(grid.at(e, 0, 0));
    } else {
        const int rows = copied_rows(weights);
        const int64_t size = size_of(type);
        const auto find = [&](int64_t expert, int64_t row) { return grid.at(expert, row, 0); };
        scales_ = copy_table(weights, workers, size, rows, grid.col_stride, find);
        layout_ = layout_with(rows == 1 ? 0 : size, rows * size);
    }

    if (!offsets.data.empty()) {
        const auto find = [&](int64_t expert, int64_t row) { return offsets.at(grid.shape, expert, row, 0); };
        zeros_ = copy_table(weights, workers, offsets.size, kPanelRows, offsets.size, find);
    }
    for (int64_t e = 0; e < weights.shape.experts && !weights.group_index.empty(); ++e) {
        group_index_.insert(group_index_.end(), group_index_of(weights, e), group_index_of(weights, e) + cols_);
    }
}

void ScaleTable::pack_moved(const Panel& source, int64_t index, uint8_t* moved) const {
    uint8_t* panel = moved + index * moved_panel_bytes();
    if (source.rows < kPanelRows) std::memset(panel, 0, moved_panel_bytes());
    for (int row = 0; row < source.rows; ++row) {
        row_copier(size_of(layout_.type))(source.scales.data + row * layout_.row_stride, layout_.col_stride,
                                          layout_.groups, kPanelRows, row, panel);
    }
}

}  // namespace moeq::panels
