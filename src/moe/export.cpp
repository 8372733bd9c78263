#include "moe/export.hpp"

#include <algorithm>
#include <utility>

#include "support/errors.hpp"

namespace moeq {
namespace {

using cpu::kPanelRows;

/// The arrays that a matrix is written to.
enum Array { kData, kScales, kZeros, kArrays };

Interval overlap(Interval a, Interval b) { return {std::max(a.first, b.first), std::min(a.end, b.end)}; }

/// The blocks that hold any of these rows or columns.
Interval blocks_of(Interval items, int64_t block) { return {items.first / block, ceil_div(items.end, block)}; }

/// Copies [group][row] to [row][group].
template <class Unit>
void transpose(const uint8_t* from, int64_t group_stride, int64_t groups, uint8_t* to) {
#pragma GCC unroll 8
    for (int64_t group = 0; group < groups; ++group)
        store(to + group * sizeof(Unit), load<Unit>(from + group * group_stride));
}

/// A rectangle of one expert's matrix, and where it goes.
class Cut {
  public:
    Cut(const char* name, const Bank& bank, int64_t expert, Interval rows, Interval cols)
        : bank_(bank),
          expert_(expert),
          rows_(rows),
          cols_(cols),
          scaled_(bank.format.has_block_scales()),
          side_(bank.scales.panel(expert, 0)) {
        check_edges(name, cols, bank.shape.cols, bank.format.block_cols(), "columns");
        bytes_ = {bank.format.row_bytes(cols.first), bank.format.row_bytes(cols.end)};
        if (bank.hadamard_block != 0) check_edges(name, cols, bank.shape.cols, bank.hadamard_block, "rotated columns");
        if (!scaled_) return;
        // A scale that was made to span a whole side goes to every part.
        const format::SideScales& usual = bank.format.info().side_scales;
        const auto [block_rows, block_cols] = bank.block;
        if (block_rows < bank.shape.rows || block_rows == usual.rows)
            check_edges(name, rows, bank.shape.rows, block_rows, "rows");
        if (block_cols < bank.shape.cols || block_cols == usual.cols)
            check_edges(name, cols, bank.shape.cols, block_cols, "columns");
        scale_rows_ = blocks_of(rows, block_rows);
        groups_ = blocks_of(cols, block_cols);
        for (const int32_t group : group_index()) {
            require(group >= groups_.first && group < groups_.end, name, " has a group_index that puts group ", group,
                    " on both sides of a cut");
        }
    }

    int64_t bytes(Array array) const {
        const int64_t scales = scale_rows_.size() * groups_.size();
        if (array == kData) return rows_.size() * bytes_.size();
        if (array == kScales) return scaled_ ? scales * size_of(side_.layout->type) : 0;
        return side_.zeros != nullptr ? scales * side_.layout->zero_bytes : 0;
    }
    /// Takes its bytes from the front of `room`.
    void place(Array array, uint8_t*& room) { out_[array] = std::exchange(room, room + bytes(array)); }
    /// What is too small for a caller to want in a buffer.
    void carve_extras(Carver& carver) {
        expert_scale_ = carver.take<float>(1);
        group_index_ = carver.take<int32_t>(std::ssize(group_index()));
        input_scales_ = carver.take<float>(bank_.input_scales.empty() ? 0 : cols_.size());
    }

    int64_t panels() const { return bank_.panels(); }

    /// The share that lies in one of the bank's panels.
    void write(int64_t panel) const {
        const Interval rows = overlap(rows_, {panel * kPanelRows, (panel + 1) * kPanelRows});
        if (rows.size() <= 0) return;
        bank_.copy_rows(expert_, rows, bytes_, out_[kData] + (rows.first - rows_.first) * bytes_.size());
        if (!scaled_) return;
        const cpu::PanelScales side = bank_.panel(expert_, panel).scales;
        // Each row of scales is read beside the first of the cut's rows that has it.
        for (int64_t index = rows.first / bank_.block.rows; index < scale_rows_.end; ++index) {
            const int64_t row = std::max(index * bank_.block.rows, rows_.first);
            if (row >= rows.end) break;
            if (row >= rows.first) write_scales(side, row, (index - scale_rows_.first) * groups_.size());
        }
    }

    Weights finish(const std::shared_ptr<const void>& owner) const {
        const auto written = [&](Array array) { return std::span<const uint8_t>(out_[array], bytes(array)); };
        Weights weights{.format = bank_.format,
                        .shape = {1, rows_.size(), cols_.size()},
                        .data = std::as_bytes(written(kData)),
                        .group_index = {group_index_, group_index().size()},
                        .owner = owner,
                        .hadamard_block = bank_.hadamard_block};
        if (scaled_ && side_.layout->zero_bytes > 1) {
            weights.biases = std::as_bytes(written(kZeros));
        } else {
            weights.zero_points = written(kZeros);
        }
        if (scaled_) weights.scales = {side_.layout->type, std::as_bytes(written(kScales))};
        if (bank_.format.info().side_scales.adjustable) weights.block = bank_.block;
        if (!bank_.expert_scales.empty()) weights.expert_scales = {&(*expert_scale_ = bank_.expert_scales[expert_]), 1};
        if (const float* factors = bank_.input_scales_of(expert_, cols_.first))
            weights.input_scales = {input_scales_, std::copy_n(factors, cols_.size(), input_scales_)};
        std::ranges::transform(group_index(), group_index_, [&](int32_t group) { return group - groups_.first; });
        return weights;
    }

  private:
    static void check_edges(const char* name, Interval items, int64_t all, int64_t block, const char* side) {
        for (const int64_t edge : {items.first, items.end}) {
            require(edge % block == 0 || edge == all, "a cut at ", edge, " is inside a block: ", name,
                    " has blocks of ", block, " ", side);
        }
    }

    std::span<const int32_t> group_index() const {
        const std::span<const int32_t> all = bank_.scales.group_index(expert_);
        return all.empty() ? all : all.subspan(cols_.first, cols_.size());
    }

    void write_scales(const cpu::PanelScales& side, int64_t row, int64_t first_scale) const {
        const cpu::ScaleLayout& layout = *side.layout;
        const auto write = [&](Array array, const uint8_t* from, int64_t size, int64_t row_stride, int64_t col_stride) {
            const auto copy = size == 1 ? transpose<uint8_t> : (size == 2 ? transpose<uint16_t> : transpose<uint32_t>);
            copy(from + row % kPanelRows * row_stride + groups_.first * col_stride, col_stride, groups_.size(),
                 out_[array] + first_scale * size);
        };
        write(kScales, side.data, size_of(layout.type), layout.row_stride, layout.col_stride);
        if (side.zeros == nullptr) return;
        write(kZeros, side.zeros, layout.zero_bytes, layout.zero_bytes, int64_t{kPanelRows} * layout.zero_bytes);
    }

    const Bank& bank_;
    int64_t expert_;
    Interval rows_, cols_, bytes_, scale_rows_, groups_;
    bool scaled_;
    cpu::PanelScales side_;
    uint8_t* out_[kArrays] = {};
    float* expert_scale_ = nullptr;
    int32_t* group_index_ = nullptr;
    float* input_scales_ = nullptr;
};

std::vector<Interval> ranges_of(const ExportOptions& options, int64_t intermediate) {
    std::vector<Interval> ranges;
    for (const auto [first, end] : options.ranges) {
        require(first >= 0 && first < end && end <= intermediate, "ranges has ", first, " to ", end,
                ", and a range must be within 0 to ", intermediate, " and not empty");
        ranges.push_back({first, end});
    }
    if (ranges.empty()) {
        require(options.parts >= 1 && intermediate % options.parts == 0, "parts is ", options.parts,
                ", and must divide the intermediate size, ", intermediate);
        for (int64_t part = 0; part < options.parts; ++part)
            ranges.push_back(Interval{0, intermediate}.share(part, options.parts));
    } else {
        require(options.parts == 1, "parts and ranges are both set");
    }
    require(options.buffers.empty() || options.buffers.size() == ranges.size(), "there are buffers for ",
            options.buffers.size(), " parts, and ", ranges.size(), " parts");
    return ranges;
}

/// Puts an array of these cuts back to back, in the caller's buffer or else in new memory.
void place(std::span<Cut> cuts, Array array, std::span<std::byte> buffer, size_t part, const char* name,
           Carver& carver) {
    int64_t needed = 0;
    for (const Cut& cut : cuts) needed += cut.bytes(array);
    require(buffer.empty() || std::ssize(buffer) == needed, name, " of part ", part, " has ", buffer.size(),
            " bytes, and must have ", needed);
    auto* room = buffer.empty() ? carver.take<uint8_t>(needed) : reinterpret_cast<uint8_t*>(buffer.data());
    if (room == nullptr) return;  // the carver is only adding up
    for (Cut& cut : cuts) cut.place(array, room);
}

void check_apart(const std::vector<ExportBuffers>& parts) {
    std::vector<std::span<std::byte>> all;
    for (const ExportBuffers& b : parts) {
        all.insert(all.end(),
                   {b.gate_up, b.down, b.gate_up_scales, b.down_scales, b.gate_up_zero_points, b.down_zero_points});
    }
    std::erase_if(all, [](std::span<std::byte> buffer) { return buffer.empty(); });
    std::ranges::sort(all, {}, &std::span<std::byte>::data);
    for (size_t i = 1; i < all.size(); ++i)
        require(all[i - 1].data() + all[i - 1].size() <= all[i].data(), "the buffers overlap each other");
}

}  // namespace

std::vector<ExpertPart> export_parts(const cpu::Device& device, const Bank* gate, const Bank& up, const Bank& down,
                                     int64_t expert, const ExportOptions& options) {
    const Interval hidden{0, up.shape.cols};
    const std::vector<Interval> ranges = ranges_of(options, up.shape.rows);
    check_apart(options.buffers);
    std::vector<Cut> cuts;
    for (const Interval range : ranges) {
        if (gate != nullptr) cuts.emplace_back("gate", *gate, expert, range, hidden);
        cuts.emplace_back("up", up, expert, range, hidden);
        cuts.emplace_back("down", down, expert, hidden, range);
    }

    const size_t per_part = cuts.size() / ranges.size();
    const auto lay_out = [&](Carver carver) {
        for (size_t part = 0; part < ranges.size(); ++part) {
            const ExportBuffers given = options.buffers.empty() ? ExportBuffers() : options.buffers[part];
            const std::span gate_up(&cuts[part * per_part], per_part - 1), last(&cuts[(part + 1) * per_part - 1], 1);
            place(gate_up, kData, given.gate_up, part, "gate_up", carver);
            place(gate_up, kScales, given.gate_up_scales, part, "gate_up_scales", carver);
            place(gate_up, kZeros, given.gate_up_zero_points, part, "gate_up_zero_points", carver);
            place(last, kData, given.down, part, "down", carver);
            place(last, kScales, given.down_scales, part, "down_scales", carver);
            place(last, kZeros, given.down_zero_points, part, "down_zero_points", carver);
        }
        for (Cut& cut : cuts) cut.carve_extras(carver);
        return carver.used();
    };
    // Not zeroed, and from the heap, whose pages a caller that exports again and again gets back warm.
    const std::shared_ptr<uint8_t[]> memory(new uint8_t[lay_out(Carver())]);
    lay_out(Carver(memory.get()));

    device.by_partition([&](int partition, auto share) {
        // All the parts of a panel together, so that each matrix is read in order.
        for (size_t matrix = 0; matrix < per_part; ++matrix) {
            const Interval own = share(device.team.slice(partition, cuts[matrix].panels()));
            for (int64_t panel = own.first; panel < own.end; ++panel) {
                for (size_t i = matrix; i < cuts.size(); i += per_part) cuts[i].write(panel);
            }
        }
    });

    std::vector<ExpertPart> parts(ranges.size());
    const Cut* cut = cuts.data();
    for (ExpertPart& part : parts) {
        if (gate != nullptr) part.gate = cut++->finish(memory);
        part.up = cut++->finish(memory);
        part.down = cut++->finish(memory);
    }
    return parts;
}

}  // namespace moeq
