// The kernels are compiled as one text, in the order that ../CMakeLists.txt gives.

using namespace metal;
using namespace moeq::msl;

// Fixed when a pipeline is made, so branches on them cost nothing. metal::Variant has them in this order.
constant int kFormat [[function_constant(0)]];
constant int kGateFormat [[function_constant(1)]];
constant int kTileTokens [[function_constant(2)]];
constant int kOperandBytes [[function_constant(3)]];

// Every kernel has these arguments, so one encoder serves them all.
// clang-format off
#define KERNEL(name, Job)                                                \
    kernel void name(constant Job& job [[buffer(0)]],                    \
                     threadgroup float* shared [[threadgroup(0)]],       \
                     uint3 group [[threadgroup_position_in_grid]],       \
                     uint simd [[simdgroup_index_in_threadgroup]],       \
                     uint lane [[thread_index_in_simdgroup]])
// clang-format on

// Keeps the arrays of the next loop in registers.
#define UNROLL _Pragma("clang loop unroll(full)")

inline int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

template <class T>
inline T element(device const uchar* array, long index) {
    return reinterpret_cast<device const T*>(array)[index];
}

inline float from_f16(uint bits) { return float(as_type<half>(ushort(bits))); }

/// The low 7 bits as E4M3 with no NaN.
inline float e4m3_magnitude(uint code) { return from_f16((code & 0x7Fu) << 7) * 256.0f; }

inline float load_float(device const uchar* array, int type, long index) {
    if (type == kF32) return element<float>(array, index);
    if (type == kF16) return from_f16(element<ushort>(array, index));
    if (type == kBf16) return as_type<float>(uint(element<ushort>(array, index)) << 16);
    const uint code = array[index];
    if (type == kE8m0) return as_type<float>(code << 23 | (code == 0 || code == 255 ? 0x00400000u : 0u));
    return as_type<float>((code & 0x7Fu) == 0x7F ? 0x7FC00000u : as_type<uint>(e4m3_magnitude(code)) | code >> 7 << 31);
}

inline void store_float(device uchar* array, int type, long index, float value) {
    if (type == kF32) {
        reinterpret_cast<device float*>(array)[index] = value;
    } else if (type == kF16) {
        reinterpret_cast<device half*>(array)[index] = half(value);
    } else {
        const uint bits = as_type<uint>(value);
        const uint rounded = isnan(value) ? bits | 0x00400000u : bits + 0x7FFFu + (bits >> 16 & 1u);
        reinterpret_cast<device ushort*>(array)[index] = ushort(rounded >> 16);
    }
}

/// As integers, magnitudes keep their order and NaN is the largest.
inline uint magnitude_bits(float value) { return as_type<uint>(value) & 0x7FFFFFFFu; }

/// The power of two that brings a row into the range of f16, as `rounding::row_scale` picks it.
inline int row_exponent(uint largest_bits) {
    const bool fits = largest_bits >= as_type<uint>(0.0625f) && largest_bits <= as_type<uint>(65504.0f);
    const int biased = int(largest_bits >> 23);
    return fits || largest_bits == 0 || biased == 255 ? 0 : max(biased - 14, 1) - 127;
}

inline float power_of_two(int exponent) { return as_type<float>(uint(exponent + 127) << 23); }
