#pragma once

// Scales that are stored apart from their weights become f32 a chunk at a time, so that one kernel serves every type
// of scale, size of group and layout.

#include "cpu/kernels/lanes.hpp"

namespace moeq::cpu {

template <class Isa>
struct SideScaleLoader {
    using F32 = typename Isa::F32;
    using U32 = typename Isa::U32;
    using L = Lanes<Isa>;

    /// A vector of consecutive scales.
    template <ScaleType Type>
    MOEQ_INLINE static F32 convert(const uint8_t* from) {
        if constexpr (Type == ScaleType::f32) {
            return load<F32>(from);
        } else if constexpr (Type == ScaleType::f16) {
            return Isa::from_f16(load<typename Isa::I16>(from));
        } else if constexpr (Type == ScaleType::bf16) {
            return as<F32>(as<U32>(Isa::extend(load<typename Isa::I16>(from))) << 16);
        } else {
            constexpr uint32_t kNan = 0x7FC00000;
            const auto code = as<U32>(Isa::extend(load<typename Isa::I8>(from)));
            if constexpr (Type == ScaleType::e8m0) {
                const U32 e = code & 255;
                return as<F32>(e << 23 | (e == 0 || e == 255 ? 0x00400000U : 0U));  // a subnormal, and NaN
            } else {
                const U32 value = as<U32>(L::e4m3_magnitude(code, 0)) | (code & 0x80000000);
                return as<F32>((code & 0x7F) == 0x7F ? kNan : value);
            }
        }
    }

    /// One group of every row, side by side.
    template <int Size>
    MOEQ_INLINE static const uint8_t* gather(const Panel& panel, const uint8_t* from, uint8_t* spare) {
        const int64_t stride = panel.scales.layout->row_stride;
        if (stride == Size && panel.rows == kPanelRows) return from;
        if (stride == 0) {
            uint32_t value = 0;
            __builtin_memcpy(&value, from, Size);
            const U32 copies = Isa::splat(value * (Size == 1 ? 0x01010101U : (Size == 2 ? 0x00010001U : 1U)));
            MOEQ_UNROLL
            for (int at = 0; at < Size * kPanelRows; at += sizeof copies) store(spare + at, copies);
            return spare;
        }
        __builtin_memset(spare, 0, Size * kPanelRows);
        for (int r = 0; r < panel.rows; ++r) __builtin_memcpy(spare + r * Size, from + r * stride, Size);
        return spare;
    }

    template <ScaleType Type, int Size>
    MOEQ_INLINE static F32 bias(const PanelScales& side, const ScaleLayout& layout, int64_t group, int row, F32 scale) {
        if (side.zeros == nullptr) return scale * static_cast<float>(-layout.usual_zero);
        if (layout.zero_bytes > 1) {
            const uint8_t* from = side.zeros + (group * kPanelRows + row) * Size;
            __builtin_prefetch(from + kScalePrefetchBytes);
            return convert<Type>(from);
        }
        return -L::to_float(L{side.zeros + group * kPanelRows, row}.i8(0) & 255) * scale;
    }

    template <ScaleType Type, bool Biases>
    [[gnu::noinline]] static void load_as(const Panel& panel, uint32_t col, int count, int step, float factor,
                                          SideGroup* __restrict out) {
        constexpr int kSize = Type == ScaleType::f32 ? 4 : (Type == ScaleType::f16 || Type == ScaleType::bf16 ? 2 : 1);
        const PanelScales& side = panel.scales;
        const ScaleLayout layout = *side.layout;
        int64_t group = col / layout.group_cols;
        for (int i = 0; i < count; ++i, col += step) {
            // Columns past the row's end repeat its last group.
            if (col >= (group + 1) * layout.group_cols && group + 1 < layout.groups) ++group;
            if (side.group_index != nullptr) group = side.group_index[smaller<int64_t>(col, panel.cols - 1)];
            const uint8_t* from = side.data + group * layout.col_stride;
            __builtin_prefetch(from + kScalePrefetchBytes);
            alignas(64) uint8_t spare[4 * kPanelRows];
            from = gather<kSize>(panel, from, spare);
            MOEQ_UNROLL
            for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
                const F32 scale = convert<Type>(from + row * kSize) * factor;
                store(out[i].scales + row, scale);
                if constexpr (Biases) store(out[i].biases + row, bias<Type, kSize>(side, layout, group, row, scale));
            }
        }
    }

    /// For `count` runs of `step` columns from `col` on: the scales times `factor`, and if `Biases`, those too.
    template <bool Biases>
    MOEQ_INLINE static void load_groups(const Panel& panel, int64_t col, int count, int step, float factor,
                                        SideGroup* out) {
        using enum ScaleType;
        switch (panel.scales.layout->type) {
            case f32: return load_as<f32, Biases>(panel, col, count, step, factor, out);
            case f16: return load_as<f16, Biases>(panel, col, count, step, factor, out);
            case bf16: return load_as<bf16, Biases>(panel, col, count, step, factor, out);
            case e8m0: return load_as<e8m0, Biases>(panel, col, count, step, factor, out);
            case e4m3: return load_as<e4m3, Biases>(panel, col, count, step, factor, out);
        }
    }
};

}  // namespace moeq::cpu
