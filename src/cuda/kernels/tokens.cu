// Rounds tokens for a product. A block takes one row, and its warps take chunks in turn.

#include "cuda/kernels.hpp"
#include "cuda/kernels/outputs.hpp"
#include "cuda/kernels/rounding.hpp"

namespace moeq::cuda {
namespace {

/// `read(col)` gives the row's quads.
MOEQ_DEVICE float find_row_scale(Precision precision, int cols, auto read) {
    if (precision != Precision::f16 && precision != Precision::nvfp4) return 1;
    int32_t largest = 0;
    for (int col = 4 * thread_index(); col < cols; col += 4 * block_threads()) {
        largest = larger(largest, largest_bits(read(col)));
    }
    auto* of_warps = &at<int32_t>(shared_memory());
    largest = largest_over(largest);
    if (lane_index() == 0) of_warps[warp_index()] = largest;
    sync_block();
    return rounding::row_scale(precision, as_float(largest_over(of_warps[smaller(lane_index(), block_warps() - 1)])));
}

/// A lane's part of one chunk of a token: where it goes in the token's lines, and its scale if it has one to write.
template <Held H>
class Piece {
  public:
    MOEQ_DEVICE Piece(const ScatterJob& job, Quad quad, float row_scale) {
        const int lane = lane_index();
        if constexpr (H == Held::f32 || H == Held::bf16) {
            if (job.rounding != Precision::f32) {
                const RoundedQuad rounded = round_quad(job.rounding, quad, row_scale);
                MOEQ_UNROLL
                for (int i = 0; i < 4; ++i) quad[i] = rounded.levels[i] * (rounded.scale.value * row_scale);
            }
        }
        if constexpr (H == Held::f32) {
            codes_ = quad;
        } else if constexpr (H == Held::bf16) {
            // Piece 2 q + h has pair h of quad q, for each of the four steps. This lane gets two of those words.
            const uint32_t pairs[2] = {to_bf16_pair(quad[0], quad[1]), to_bf16_pair(quad[2], quad[3])};
            MOEQ_UNROLL
            for (int i = 0; i < 2; ++i) {
                const int from = (lane % 2 * 2 + i) * 8 + lane / 4;
                const uint32_t first = shuffle(pairs[0], from), second = shuffle(pairs[1], from);
                codes_[i] = lane / 2 % 2 == 0 ? first : second;
            }
            byte_ = 8 * lane;
        } else if constexpr (H == Held::int8) {
            const RoundedQuad rounded = round_quad<Precision::int8>(quad, 1);
            codes_ = rounded.bytes();
            byte_ = 4 * lane;
            scale_ = rounded.scale.stored & Int8Step::kScaleBits;
            const int half_sum = sum_over<4>(dot4(0x01010101, codes_, 0));
            half_sums_ = permute_bytes(half_sum, shuffle_xor(half_sum, 4), 0x5410);
        } else if constexpr (H == Held::fp8) {
            const RoundedQuad rounded = round_quad<Precision::fp8>(quad, 1);
            codes_ = rounded.bytes();
            byte_ = lane % 8 * 16 + lane / 8 * 4;  // piece q has quad q of each step
            scale_ = rounded.scale.stored;
        } else {
            constexpr Precision kPrecision = H == Held::mxfp4 ? Precision::mxfp4 : Precision::nvfp4;
            const RoundedQuad rounded = round_quad<kPrecision>(quad, row_scale);
            const int apart = job.out.nibble_distance / 4;
            const uint32_t other = shuffle_xor(rounded.bytes(), apart);
            codes_ = (lane & apart) == 0 ? rounded.bytes() | other << 4 : other | rounded.bytes() << 4;
            byte_ = 4 * (lane / (2 * apart) * apart + lane % apart);
            scale_ = rounded.scale.stored;
            writes_ = (lane & apart) == 0;
        }
    }

    MOEQ_DEVICE void write(const Tokens& tokens, int chunk, int row) const {
        constexpr TokenShape kShape = token_shape(H);
        const int64_t index = chunk * tokens.rows + row;
        if constexpr (H == Held::f32) {
            at<Quad>(tokens.codes + index * kShape.code_bytes + 16 * lane_index()) = codes_;
        } else if (writes_) {
            const int in_group = row % kGroupRows;
            at<Codes>(tokens.codes + (index - in_group) * kShape.code_bytes + byte_ / kLineBytes * kLineGroupBytes +
                      swizzled(in_group, byte_ % kLineBytes)) = codes_;
        }
        uint8_t* scales = tokens.scales + (kShape.scale_bytes != 0 ? index * kShape.scale_bytes : 0);
        if constexpr (H == Held::int8) {
            constexpr int kLanes = kStepCols / 4;
            uint8_t* to = scales - row % kGroupRows * kShape.scale_bytes +
                          int8_step_offset(row % kGroupRows, lane_index() / kLanes);
            if (lane_index() % kLanes == 0) at<Int8Step>(to) = {as_float(scale_), half_sums_};
        } else if constexpr (H == Held::fp8) {
            if (lane_index() == 0) at<uint32_t>(scales) = scale_;
        } else if constexpr (kShape.scale_bytes != 0) {
            constexpr int kLanes = kWarpLanes / kShape.scale_bytes;
            if (lane_index() % kLanes == 0) scales[lane_index() / kLanes] = scale_;
        }
    }

  private:
    using Codes =
        std::conditional_t<H == Held::f32, Quad, std::conditional_t<H == Held::bf16, Pack<uint32_t, 2>, uint32_t>>;

    Codes codes_;
    int byte_ = 0;
    uint32_t scale_ = 0;
    uint32_t half_sums_ = 0;
    bool writes_ = true;
};

/// The row of a slot, or -1 if it is skipped.
MOEQ_DEVICE int find_row(const ScatterJob& job, int slot) {
    const int expert = expert_of(job.slots, slot);
    return expert >= 0 ? row_of(job.plan, slot, expert) : -1;
}

template <Held H>
MOEQ_KERNEL(256, 4)
scatter(MOEQ_JOB ScatterJob job) {
    wait_for_earlier_kernels();
    const int source = block_index();
    const int first_slot = source * job.slots_per_row;
    const int first_rows = lane_index() < job.slots_per_row ? find_row(job, first_slot + lane_index()) : -1;
    const bool from_x = job.x.data != nullptr;
    const int row = uniform(first_rows);
    if (job.slots_per_row == 1 && row < 0) return;
    const int expert = from_x ? 0 : expert_of(job.slots, source);
    const float input_weight = from_x ? 1 : weight_of(job.input_weights, source);

    const auto read = [&](int col) {
        if (from_x) return read_quad(job.x, source, col);
        if (col >= job.cols) return Quad{};
        const bool gated = job.gate.values != nullptr;
        Quad quad = first_sums(job.up, row, col);
        Quad gate = gated ? first_sums(job.gate, row, col) : quad;
        quad = to_outputs(quad, job.up, expert, row, col, input_weight);
        if (gated) gate = to_outputs(gate, job.gate, expert, row, col, input_weight);
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i)
            quad[i] = col + i < job.cols ? activate(job.activation, gated, gate[i], quad[i]) : 0;
        return quad;
    };
    const float row_scale = H != Held::fp8 && H != Held::int8 ? find_row_scale(job.rounding, job.cols, read) : 1;

    MOEQ_ROLLED
    for (int chunk = warp_index(); chunk * kChunkCols < job.cols; chunk += block_warps()) {
        const Piece<H> piece(job, read(chunk * kChunkCols + 4 * lane_index()), row_scale);
        MOEQ_ROLLED
        for (int i = 0; i < job.slots_per_row; ++i) {
            const int to = i < kWarpLanes ? shuffle(first_rows, i) : find_row(job, first_slot + i);
            if (to < 0) continue;
            piece.write(job.out, chunk, to);
            if (H == Held::nvfp4 && chunk == 0 && lane_index() == 0) job.out.row_scales[to] = row_scale;
        }
    }
}

MOEQ_KERNEL(256, 1) quantize(MOEQ_JOB QuantizeJob job) {
    wait_for_earlier_kernels();
    const ActivationFormat format = activation_format(job.precision);
    const int64_t row = block_index();
    const int cols = static_cast<int>(job.x.cols);
    const auto read = [&](int col) { return read_quad(job.x, row, col); };
    const float row_scale = find_row_scale(job.precision, cols, read);
    if (format.row_scale && thread_index() == 0) job.row_scales[row] = row_scale;

    uint8_t* codes = job.codes + row * ceil_div(int64_t{cols} * format.code_bits, 8);
    for (int chunk = warp_index(); chunk * kChunkCols < cols; chunk += block_warps()) {
        const int first = chunk * kChunkCols + 4 * lane_index();
        const RoundedQuad q = round_quad(job.precision, read(first), row_scale);
        const float scale = q.scale.value * row_scale;
        const float sum = sum_over<kStepCols / 4>(q.levels[0] + q.levels[1] + q.levels[2] + q.levels[3]);
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int col = first + i;
            if (col >= cols) break;
            job.values[row * cols + col] = q.levels[i] * scale;
            if (format.code_bits == 16) at<uint16_t>(codes + 2 * int64_t{col}) = q.codes[i];
            if (format.code_bits == 8) codes[col] = q.codes[i];
            if (format.code_bits == 4 && i % 2 == 0)
                codes[col / 2] = q.codes[i] | (col + 1 < cols ? q.codes[i | 1] << 4 : 0);
        }
        if (format.block_cols == 0 || first % format.block_cols != 0 || first >= cols) continue;
        const int64_t block = row * ceil_div(cols, format.block_cols) + first / format.block_cols;
        if (format.scale_type == ScaleType::f32) at<uint32_t>(job.scales + 4 * block) = q.scale.stored;
        if (format.scale_type != ScaleType::f32) job.scales[block] = q.scale.stored;
        if (job.precision == Precision::int8) job.sums[block] = scale * sum;
    }
}

}  // namespace

KernelOf<ScatterJob> scatter_kernel(Held held) {
    switch (held) {
        case Held::f32: return scatter<Held::f32>;
        case Held::bf16: return scatter<Held::bf16>;
        case Held::int8: return scatter<Held::int8>;
        case Held::fp8: return scatter<Held::fp8>;
        case Held::mxfp4: return scatter<Held::mxfp4>;
        default: return scatter<Held::nvfp4>;
    }
}

KernelOf<QuantizeJob> quantize_kernel() { return quantize; }

}  // namespace moeq::cuda
