// tests/python/test_formats.py ties `dequantize` to outside oracles; these tie the kernels to `dequantize`.

#include "formats/scalars.hpp"
#include "helpers.hpp"

namespace moeq::test {
namespace {

class Formats : public OnEveryPath {};
MOEQ_ON_EVERY_PATH(Formats);

/// Ragged for the formats that allow it.
int64_t some_cols(Format format) {
    return round_up(int64_t{format.block_cols() == 1 ? 301 : 280}, format.block_cols());
}

TEST_P(Formats, KernelsDecodeEveryWeightExactly) {
    for (const Format format : formats()) {
        const Shape shape{1, 45, some_cols(format)};
        const Weights weights = random_weights(format, shape, rng_);
        Floats decoded(shape.rows * shape.cols);
        weights.dequantize(decoded);
        Floats identity(shape.cols * shape.cols);
        Floats transposed;
        for (int64_t col = 0; col < shape.cols; ++col) {
            identity[col * shape.cols + col] = 1;
            for (int64_t row = 0; row < shape.rows; ++row) transposed.push_back(decoded[row * shape.cols + col]);
        }
        for (const Options& options : every_setting()) {
            if (options.precision != Precision::f32) continue;
            EXPECT_TRUE(run(Linear(weights, options), identity) == transposed) << format.name() << describe(options);
        }
    }
}

TEST_P(Formats, KernelsDecodeEveryHalfAndFp8Code) {
    const float one = 1;
    for (const Format format : {"f16", "bf16", "f8_e4m3", "fp8_block"}) {
        const int bytes = format.block_bytes();
        const int64_t codes = int64_t{1} << (8 * bytes);
        std::vector<uint8_t> pattern(codes * bytes);
        for (int64_t i = 0; i < codes * bytes; ++i) pattern[i] = i / bytes >> (i % bytes * 8);
        Weights weights = repeated(format, {1, codes, 1}, pattern);
        if (format.has_block_scales()) {
            weights.scales = {&one, 1};
            weights.block = {256, 32};
        }
        Floats want(codes);
        weights.dequantize(want);
        for (const Options& options : every_setting()) {
            const Linear linear(weights, options);
            const Floats got = run(linear, {1});
            const bool flushes = validation::precision_in(linear.explain(1)) == Precision::bf16;
            for (int64_t code = 0; code < codes; ++code) {
                if (flushes && std::fpclassify(want[code]) == FP_SUBNORMAL && got[code] == 0) continue;
                ASSERT_TRUE(got[code] == want[code] || (std::isnan(got[code]) && std::isnan(want[code])))
                    << format.name() << " code " << code << ", " << describe(options);
            }
        }
    }
}

TEST_P(Formats, PackingLosesNothingAndAddsLittle) {
    for (const Format format : formats()) {
        const Weights weights = Guarded::copy_of(random_weights(format, {3, 37, some_cols(format)}, rng_));
        const PackedWeights packed = weights.pack(context());
        for (int64_t expert = 0; expert < 3; ++expert) {
            std::vector<std::byte> restored(weights.expert(expert).size());
            packed.unpack(expert, restored);
            EXPECT_TRUE(std::equal(restored.begin(), restored.end(), weights.expert(expert).begin())) << format.name();
        }
        EXPECT_EQ(packed.bytes(), weights.packed_bytes());
        const Weights even = random_weights(format, {2, 64, 512}, rng_);
        EXPECT_LE(even.packed_bytes(), (std::ssize(even.data) + std::ssize(even.scales.data)) * 106 / 100)
            << format.name();
    }
}

TEST(Packing, ReportsEachSourceByteOnce) {
    Rng rng(1);
    const Weights weights = random_weights("q4_k", {9, 1001, 4096}, rng);
    const std::byte* next = weights.data.data();
    int calls = 0;
    weights.pack(Context({.threads = 1}), {.consumed = [&](std::span<const std::byte> part) {
                     EXPECT_EQ(part.data(), next);
                     next += part.size();
                     ++calls;
                 }});
    EXPECT_EQ(next, weights.data.data() + weights.data.size());
    EXPECT_GT(calls, 9);
}

TEST(Format, IsFoundByItsGgufTypeAndInAnyLetterCase) {
    for (const Format format : formats()) {
        EXPECT_TRUE(supports(format));
        EXPECT_FALSE(supports(format, "metal"));
        if (const std::optional<int> id = format.gguf_type()) {
            EXPECT_EQ(Format::from_gguf_type(*id), format);
        }
    }
    EXPECT_EQ(Format("Q4_K"), Format("q4_k"));
    EXPECT_EQ(Format::from_gguf_type(-1), std::nullopt);
}

TEST(Scalars, HalvesRoundToNearestEven) {
    for (uint16_t half = 0; half < 0x7BFF; ++half) {
        const float low = f16_to_f32(half);
        const float middle = (low + f16_to_f32(half + 1)) / 2;
        ASSERT_EQ(f32_to_f16(low), half);
        ASSERT_EQ(f32_to_f16(-low), half | 0x8000);
        ASSERT_EQ(f32_to_f16(middle), half + (half & 1));
        ASSERT_EQ(f32_to_f16(std::nextafter(middle, 0.0F)), half);
        ASSERT_EQ(f32_to_f16(std::nextafter(middle, 1e9F)), half + 1);
    }
    EXPECT_EQ(f32_to_f16(65520), 0x7C00);
}

}  // namespace
}  // namespace moeq::test
