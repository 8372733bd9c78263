#include "cuda/helpers.hpp"
#include "formats/side_scales.hpp"

namespace moeq::test {
namespace {

class Products : public OnEveryPath {};
MOEQ_ON_EVERY_PATH(Products);

constexpr double kRoundedAlike = 2e-4;

TEST_P(Products, MatchAReferenceThatRoundsAlikeInEveryFormat) {
    for (const Format format : formats()) {
        // Columns end inside a chunk if the block allows it.
        const Weights weights = random_weights(format, {1, 38, round_up(int64_t{291}, format.block_cols())}, rng_);
        for (const Options& options : every_setting()) {
            for (const int64_t tokens : {2, 70}) {
                if (tokens > 2 && options.kernel == Kernel::matvec) continue;
                ASSERT_LT(error_rounded_alike(weights, options, gaussian(tokens * weights.shape.cols, rng_)),
                          options.kernel == Kernel::gemm ? kRoundedAlike : 1e-5)
                    << format.name() << ", " << tokens << " tokens, " << describe(options);
            }
        }
    }
}

TEST_P(Products, TakeAnyNumberOfTokensRowsAndSplits) {
    for (const Shape shape : {Shape{1, 1, 256}, {1, 48, 2304}, {1, 530, 256}}) {
        const Weights weights = random_weights("q4_k", shape, rng_);
        for (const int64_t tokens : {1, 16, 17, 64, 129}) {
            const Floats x = gaussian(tokens * shape.cols, rng_);
            for (const Precision precision : {Precision::bf16, Precision::int8}) {
                ASSERT_LT(error_rounded_alike(weights, {context(), precision, Kernel::gemm}, x), kRoundedAlike)
                    << shape.rows << " rows, " << tokens << " tokens, " << precision_name(precision);
            }
        }
    }
}

/// On a GPU with many processors, other small products are split too finely to use a stage twice.
TEST_P(Products, GoRoundTheirRingsWhenUnsplit) {
    const Weights weights = random_weights("q4_k", {1, 16, 5120}, rng_);
    for (const int64_t tokens : {3, 70}) {
        EXPECT_LT(error_rounded_alike(weights, {context(), Precision::automatic, Kernel::gemm, true},
                                      gaussian(tokens * 5120, rng_)),
                  kRoundedAlike);
    }
}

TEST_P(Products, RoundActivationsToEveryPrecision) {
    using enum Precision;
    const Floats x = gaussian(int64_t{9} * 320, rng_);
    const Weights weights = random_weights("q4_0", {1, 40, 320}, rng_);
    for (const Precision precision : {bf16, f16, fp8, mxfp4, nvfp4}) {
        EXPECT_EQ(validation::precision_in(Linear(weights, {context(), precision}).explain(9)), precision);
        EXPECT_LT(error_rounded_alike(weights, {context(), precision}, x), kRoundedAlike) << precision_name(precision);
    }
}

TEST_P(Products, UseNarrowTensorCoresWhereTheGpuHasThem) {
    using enum Precision;
    for (const auto& [format, precision] : {std::pair<Format, Precision>{"f8_e4m3", fp8},
                                            {"fp8_block", fp8},
                                            {"fp8_channel", fp8},
                                            {"mxfp4", mxfp4},
                                            {"mxfp4_hf", mxfp4},
                                            {"nvfp4", nvfp4},
                                            {"nvfp4_hf", nvfp4}}) {
        const Weights weights = random_weights(format, {1, 40, 320}, rng_);
        const std::string kernel = Linear(weights, {context(), precision}).explain(9);
        const int architecture = std::stoi(kernel.substr(3));
        EXPECT_EQ(kernel.find("held in") == std::string::npos,
                  precision == fp8 ? architecture >= 89 : architecture / 10 == 12)
            << kernel;
        for (const int64_t tokens : {9, 30, 90, 128}) {
            if (tokens > 9 && format != Format("fp8_block") && format != Format("nvfp4")) continue;
            EXPECT_LT(error_rounded_alike(weights, {context(), precision}, gaussian(tokens * 320, rng_)), kRoundedAlike)
                << kernel;
        }
    }
}

/// Lanes look up the scales of 4 or 32 chunks at once, and a split may start among those.
TEST_P(Products, ApplyTheRightFp8ScaleToEveryChunk) {
    for (const BlockShape block : {BlockShape{128, 128}, {1, 128}, {2, 384}}) {
        Weights weights = random_weights("fp8_block", {1, 34, 4480}, rng_);
        weights.block = block;
        const Floats scales = gaussian(scale_shape(weights).rows * scale_shape(weights).cols, rng_);
        weights.scales = scales;
        for (const bool unsplit : {false, true}) {
            EXPECT_LT(error_rounded_alike(weights, {context(), Precision::fp8, Kernel::gemm, unsplit},
                                          gaussian(int64_t{unsplit ? 66 : 2} * 4480, rng_)),
                      kRoundedAlike)
                << block.rows << " x " << block.cols;
        }
    }
}

class Decoding : public OnEveryPath {
  protected:
    void expect_exact(const Weights& weights) {
        const Floats x = gaussian(2 * weights.shape.cols, rng_);
        for (const Options& options : every_setting()) {
            EXPECT_LT(error_rounded_alike(weights, options, x), kRoundedAlike) << describe(options);
        }
    }
};
MOEQ_ON_ONE_GPU(Decoding);

TEST_P(Decoding, GivesTheSameValuesAndBytesBackInEveryFormat) {
    for (const Format format : formats()) {
        SCOPED_TRACE(format.name());
        const Weights weights = random_weights(format, {2, 37, round_up(int64_t{163}, format.block_cols())}, rng_);
        const auto [experts, rows, cols] = weights.shape;
        const PackedWeights packed = weights.pack(context());
        Floats want(rows * cols), got = nans(rows * cols);
        weights.dequantize(1, 0, want);
        packed.dequantize(1, rows_of(got, cols));
        EXPECT_TRUE(got == want);
        for (const DType dtype : {DType::f16, DType::bf16}) {
            std::vector<uint16_t> halves(want.size());
            packed.dequantize(1, {halves.data(), dtype, rows, cols});
            const auto narrow = dtype == DType::f16 ? f32_to_f16 : f32_to_bf16;
            EXPECT_TRUE(std::ranges::equal(halves, got, {}, {}, narrow));
        }
        std::vector<std::byte> bytes(weights.expert(1).size());
        packed.unpack(1, bytes);
        EXPECT_TRUE(std::ranges::equal(bytes, weights.expert(1)));
    }
}

TEST_P(Decoding, AddsAtMostSixPercent) {
    for (const Format format : formats()) {
        const Weights weights = random_weights(format, {1, 128, 768}, rng_);
        EXPECT_LE(weights.pack(context()).bytes(),
                  1.06 * static_cast<double>(weights.data.size() + weights.scales.data.size()))
            << format.name();
    }
}

TEST_P(Decoding, AppliesSideScalesOfAnyTypeAndBlock) {
    using enum ScaleType;
    for (const Format format : {"fp8_block", "int4"}) {
        Weights weights = random_weights(format, {1, 75, 424}, rng_);
        for (const auto& [block, type] : {std::pair<BlockShape, ScaleType>{{32, 32}, e8m0},
                                          {{128, 64}, f16},
                                          {{64, 256}, bf16},
                                          {{1, 96}, e4m3},
                                          {{5, 424}, f32}}) {
            SCOPED_TRACE(testing::Message() << format.name() << " " << block.rows << " x " << block.cols);
            weights.block = block;
            const Floats values = gaussian(scale_shape(weights).rows * scale_shape(weights).cols, rng_);
            std::vector<uint8_t> bytes(values.size() * size_of(type));
            for (size_t i = 0; i < values.size(); ++i) store_scale(&bytes[i * size_of(type)], type, values[i]);
            weights.scales = {type, std::as_bytes(std::span(bytes))};
            expect_exact(weights);
        }
    }
}

TEST_P(Decoding, ReadsEveryExponentOfEveryTypeOfScale) {
    using enum ScaleType;
    constexpr int64_t kRows = 256, kCols = 64;
    Weights weights = random_weights("mxfp4_hf", {1, kRows, kCols}, rng_);
    for (const ScaleType type : {f32, f16, bf16, e8m0, e4m3}) {
        const auto size = static_cast<size_t>(size_of(type));
        std::vector<uint8_t> bytes(2 * kRows * size);
        for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = i % size == size - 1 ? i / size / 2 : rng_() & 0xF0;
        weights.scales = {type, std::as_bytes(std::span(bytes))};
        Floats want(kRows * kCols), got(kRows * kCols);
        weights.dequantize(0, 0, want);
        weights.pack(context()).dequantize(0, rows_of(got, kCols));
        const auto agree = [](float a, float b) { return a == b || (!std::isfinite(a) && !std::isfinite(b)); };
        EXPECT_TRUE(std::ranges::equal(got, want, agree)) << static_cast<int>(type);
    }
}

TEST_P(Decoding, MultipliesFp4WithScalesFarFromOne) {
    Weights weights = random_weights("mxfp4_hf", {1, 32, 128}, rng_);
    for (const int exponent : {-100, 100}) {
        const std::vector<uint8_t> bytes(size_t{32} * 4, 127 + exponent);
        weights.scales = {ScaleType::e8m0, std::as_bytes(std::span(bytes))};
        expect_exact(weights);
    }
}

TEST_P(Decoding, AppliesZeroPointsAndGroupIndices) {
    Weights weights = random_weights("int4", {1, 45, 328}, rng_);
    for (const auto& [group, has_zeros, has_index] :
         {std::tuple{8, false, false}, {32, true, false}, {128, true, true}}) {
        const int64_t groups = ceil_div(int64_t{328}, group);
        const Floats scales = gaussian(45 * groups, rng_);
        std::vector<uint8_t> zeros(has_zeros ? scales.size() : 0);
        Ids index(has_index ? 328 : 0);
        for (uint8_t& zero : zeros) zero = rng_() % 17;
        for (int32_t& member : index) member = static_cast<int32_t>(rng_() % groups);
        weights.block = {1, group};
        weights.scales = scales;
        weights.zero_points = zeros;
        weights.group_index = index;
        expect_exact(weights);
    }
}

TEST_P(Decoding, AppliesBiasesAndAnyZeroPoint) {
    for (const Format format : {"int4", "uint5", "uint6", "uint8"}) {
        Weights weights = random_weights(format, {1, 45, round_up(int64_t{328}, format.info().unit_cols)}, rng_);
        const Floats scales = gaussian(int64_t{45} * 6, rng_), biases = gaussian(std::ssize(scales), rng_);
        std::vector<uint8_t> zeros(scales.size());
        for (uint8_t& zero : zeros) zero = rng_();
        weights.block = {1, 64};
        weights.scales = scales;
        weights.biases = std::as_bytes(std::span(biases));
        expect_exact(weights);
        weights.biases = {};
        weights.zero_points = zeros;
        expect_exact(weights);
    }
}

TEST_P(Decoding, QuantizersGiveTheCodesOfTheCpu) {
    using enum Precision;
    constexpr int64_t kCols = 299;
    Floats x = gaussian(8 * kCols, rng_);
    const float factors[] = {1, 1e-38F, 1e-30F, 1e6F, 1e30F, 0, 1e-3F, 1};
    for (size_t i = 0; i < x.size(); ++i) x[i] *= factors[i / kCols] * (i % 97 == 0 ? 50.0F : 1);
    for (const Precision precision : {int8, fp8, mxfp4, nvfp4, bf16, f16}) {
        SCOPED_TRACE(precision_name(precision));
        const QuantizedActivations want = quantize_activations(rows_of(x, kCols), precision);
        const QuantizedActivations got = quantize_activations(OnGpu(x, kCols).matrix(), precision, context());
        EXPECT_EQ(got.codes, want.codes);
        EXPECT_EQ(got.scales, want.scales);
        EXPECT_EQ(got.sums, want.sums);
        EXPECT_EQ(got.row_scales, want.row_scales);
        EXPECT_EQ(got.values, want.values);
    }
}

TEST_P(Decoding, ConvertsHalfPrecisionInputsAndOutputsAtAnyAlignment) {
    constexpr int64_t kTokens = 5, kRows = 41, kCols = 75, kStride = 90;
    const Weights weights = random_weights("f16", {1, kRows, kCols}, rng_);
    for (const Options& options : every_setting()) {
        const Linear linear(weights, options);
        for (const DType dtype : {DType::f16, DType::bf16}) {
            const auto narrow = dtype == DType::f16 ? f32_to_f16 : f32_to_bf16;
            const auto widen = dtype == DType::f16 ? f16_to_f32 : bf16_to_f32;
            Floats x = gaussian(kTokens * kCols, rng_);
            std::vector<uint16_t> halves(kTokens * kStride, 0xFFFF);
            std::vector<uint16_t> want = halves;
            for (size_t i = 0; i < x.size(); ++i) x[i] = widen(halves[i / kCols * kStride + i % kCols] = narrow(x[i]));
            const OnGpu in(halves, kStride), out(want, kStride);
            const Floats y = run(linear, x);
            for (size_t i = 0; i < y.size(); ++i) want[i / kRows * kStride + i % kRows] = narrow(y[i]);
            linear({in.data(), dtype, kTokens, kCols, kStride}, {out.data(), dtype, kTokens, kRows, kStride});
            EXPECT_EQ(out.get(), want);
        }
    }
}

TEST_P(Decoding, IndexedProductsEqualDenseOnes) {
    constexpr int64_t kTokens = 7, kSlots = 3, kRows = 37, kCols = 64;
    const Weights bank = random_weights("q5_0", {4, kRows, kCols}, rng_);
    Ids ids(kTokens * kSlots);
    for (int32_t& id : ids) id = static_cast<int32_t>(rng_() % 5) - 1;
    for (const Options& options : every_setting()) {
        for (const int64_t slots_per_row : {kSlots, int64_t{1}}) {
            const Floats x = gaussian(kTokens * kSlots / slots_per_row * kCols, rng_);
            Floats got = nans(kTokens * kSlots * kRows);
            Linear(bank, options)(rows_of(x, kCols), rows_of(ids, kSlots), rows_of(got, kRows));
            std::vector<Floats> dense(4);
            for (int64_t e = 0; e < 4; ++e)
                dense[e] = run(Linear(Weights{bank.format, {1, kRows, kCols}, bank.expert(e)}, options), x);
            for (int64_t i = 0; i < std::ssize(got); ++i) {
                const int64_t slot = i / kRows;
                ASSERT_EQ(got[i], ids[slot] < 0 ? 0 : dense[ids[slot]][slot / slots_per_row * kRows + i % kRows])
                    << slot;
            }
        }
    }
}

TEST_P(Decoding, AGroupEqualsItsMembersAndMayWriteOverItsInput) {
    const std::vector<Operand> members = {random_weights("q4_k", {1, 256, 256}, rng_),
                                          random_weights("f16", {1, 7, 256}, rng_).pack(),
                                          random_weights("nvfp4_hf", {1, 48, 256}, rng_).pack(context())};
    for (const Options& options : every_setting()) {
        const Floats x = gaussian(int64_t{3} * 256, rng_);
        const OnGpu<float> y[] = {{x, 256}, {nans(21), 7}, {nans(144), 48}};
        LinearGroup(members, options)(y[0].matrix(), std::vector{y[0].matrix(), y[1].matrix(), y[2].matrix()});
        for (size_t i = 0; i < members.size(); ++i) {
            EXPECT_LT(relative_l2(y[i].get(), doubles(run(Linear(members[i], options), x))), 1e-6) << i;
        }
    }
}

}  // namespace
}  // namespace moeq::test
