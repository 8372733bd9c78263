#include <algorithm>

#include "checkpoint/source.hpp"
#include "formats/side_scales.hpp"
#include "helpers.hpp"

namespace moeq::test {
namespace {

using validation::reference_product;

class Products : public OnEveryPath {};
MOEQ_ON_EVERY_PATH(Products);

TEST_P(Products, MatchAReferenceThatRoundsAlikeAtEveryTokenCount) {
    const std::vector<Options> settings = every_setting();
    for (const Format format : formats()) {
        const Weights weights = random_weights(format, {1, 38, 512}, rng_);
        for (const int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 8, 11, 15, 33, 80}) {
            if (tokens > unless_cross_built(80, 11)) break;
            const Floats x = gaussian(tokens * 512, rng_);
            for (const Options& options : settings) {
                ASSERT_LT(error_rounded_alike(weights, options, x), 1e-5)
                    << format.name() << ", " << tokens << " tokens, " << describe(options);
            }
        }
    }
}

TEST_P(Products, TakeExpertScalesAfterPacking) {
    const PackedWeights packed = random_weights("q4_0", {1, 38, 64}, rng_).pack(context());
    const Floats x = gaussian(3 * 64, rng_), scale = {-4};
    Floats wanted = run(Linear(packed, {context()}), x);
    const PackedWeights scaled = packed.with_expert_scales(scale);
    EXPECT_EQ(run(Linear(packed, {context()}), x), wanted);
    for (float& value : wanted) value *= scale[0];
    EXPECT_EQ(run(Linear(scaled, {context()}), x), wanted);
    EXPECT_INVALID(packed.with_expert_scales(x), "expert_scales has 192");
}

TEST_P(Products, KeepTheirAccuracyWithOutlierChannels) {
    constexpr int64_t kCols = 4096;
    Floats x = gaussian(16 * kCols, rng_);
    for (size_t i = 0; i < x.size(); ++i) x[i] *= i % kCols % 200 == 17 ? 50 : 1;
    for (const Format format : formats()) {
        const Weights weights = random_weights(format, {1, unless_cross_built(128, 32), kCols}, rng_);
        const Floats y = run(Linear(weights, {context(), Precision::int8}), x);
        EXPECT_LT(relative_l2(y, reference_product(weights, 0, doubles(x))), 1.4e-2) << format.name();
    }
}

TEST_P(Products, StayAccurateOnVeryLongRows) {
    const Weights weights = random_weights("bf16", {1, 32, 1 << 17}, rng_);
    const Floats x = gaussian(1 << 17, rng_);
    for (const Options& options : every_setting()) EXPECT_LT(error_rounded_alike(weights, options, x), 1e-5);
}

TEST_P(Products, RoundActivationsToEveryPrecision) {
    if (!on_cpu()) GTEST_SKIP() << "Metal multiplies in f16 or f32";
    using enum Precision;
    const Floats x = gaussian(int64_t{9} * 288, rng_);
    for (const Format format : {"q4_0", "fp8_block", "bf16"}) {
        const Weights weights = random_weights(format, {1, 40, 288}, rng_);
        for (const Precision precision : {bf16, f16, fp8, mxfp4, nvfp4}) {
            const Options options{context(), precision};
            EXPECT_EQ(validation::precision_in(Linear(weights, options).explain(9)), precision);
            EXPECT_LT(error_rounded_alike(weights, options, x), 1e-5) << format.name() << describe(options);
        }
    }
}

/// With one token and with several, which use different kernels.
void expect_exact(const Weights& weights, const std::vector<Options>& settings, Rng& rng) {
    for (const int64_t tokens : {1, 9}) {
        const Floats x = gaussian(tokens * weights.shape.cols, rng);
        for (const Options& options : settings)
            EXPECT_LT(error_rounded_alike(weights, options, x), 1e-5) << describe(options);
    }
}

TEST_P(Products, ApplySideScalesOfAnyTypeAndBlockWithRaggedEdges) {
    using enum ScaleType;
    constexpr int64_t kCols = unless_cross_built(2216, 552);
    const std::vector<Options> settings = every_setting();
    for (const Format format : {"fp8_block", "int4"}) {
        Weights weights = random_weights(format, {1, unless_cross_built(75, 37), kCols}, rng_);
        for (const BlockShape block : {BlockShape{32, 32}, {128, 64}, {64, 256}, {1, 96}, {5, kCols}, {1, 4096}}) {
            for (const ScaleType type : {f32, f16, bf16, e8m0, e4m3}) {
                SCOPED_TRACE(testing::Message() << format.name() << " " << block.rows << " x " << block.cols);
                weights.block = block;
                const Floats values = gaussian(scale_shape(weights).rows * scale_shape(weights).cols, rng_);
                std::vector<uint8_t> bytes(values.size() * size_of(type));
                for (size_t i = 0; i < values.size(); ++i) store_scale(&bytes[i * size_of(type)], type, values[i]);
                const Guarded guarded(std::as_bytes(std::span(bytes)));
                weights.scales = {type, guarded.bytes()};
                expect_exact(weights, settings, rng_);
            }
        }
    }
}

TEST_P(Products, ApplyZeroPointsAndGroupIndices) {
    Weights weights = random_weights("int4", {1, 45, 328}, rng_);
    for (const int64_t group : {8, 32, 128}) {
        const int64_t groups = ceil_div(int64_t{328}, group);
        const Floats scales = gaussian(45 * groups, rng_);
        std::vector<uint8_t> zeros(scales.size());
        Ids index(328);
        for (uint8_t& zero : zeros) zero = rng_() % 17;
        for (int32_t& member : index) member = static_cast<int32_t>(rng_() % groups);
        weights.block = {1, group};
        weights.scales = scales;
        for (const int variant : {0, 1, 2, 3}) {
            SCOPED_TRACE(testing::Message() << "group " << group << ", variant " << variant);
            weights.zero_points = std::span(zeros).first(variant % 2 * zeros.size());
            weights.group_index = std::span(index).first(variant / 2 * index.size());
            expect_exact(weights, every_setting(), rng_);
        }
    }
}

TEST_P(Products, ApplyBiasesAndAnyZeroPoint) {
    for (const Format format : {"int4", "uint5", "uint6", "uint8"}) {
        Weights weights = random_weights(format, {1, 45, round_up(int64_t{328}, format.info().unit_cols)}, rng_);
        Floats scales = gaussian(int64_t{45} * 6, rng_), biases = gaussian(std::ssize(scales), rng_);
        // With few bits, as in files, their products are exact. So a path that rounds weights does so as the reference.
        for (Floats* values : {&scales, &biases})
            for (float& value : *values) value = f16_to_f32(f32_to_f16(value));
        std::vector<uint8_t> zeros(scales.size());
        for (uint8_t& zero : zeros) zero = rng_();
        weights.block = {1, 64};
        weights.scales = scales;
        weights.biases = std::as_bytes(std::span(biases));
        expect_exact(weights, every_setting(), rng_);
        weights.biases = {};
        weights.zero_points = zeros;
        expect_exact(weights, every_setting(), rng_);
    }
}

TEST_P(Products, ReadTransposedAndInterleavedWeights) {
    for (const Format format : {"f32", "bf16", "f8_e4m3", "int4", "q4_0"}) {
        const int64_t cols = round_up(int64_t{291}, format.block_cols());
        Weights weights = Guarded::copy_of(random_weights(format, {1, 80, cols}, rng_));
        for (const Layout layout : {Layout::columns, format == Format("int4") ? Layout::awq : Layout::rows}) {
            SCOPED_TRACE(testing::Message() << format.name() << ", layout " << static_cast<int>(layout));
            weights.layout = layout;
            expect_exact(weights, every_setting(), rng_);
            if (layout != Layout::awq) expect_exact(half_of(weights, 1, true), every_setting(), rng_);
        }
    }
}

TEST_P(Products, ConvertHalfPrecisionInputsAndOutputs) {
    constexpr int64_t kTokens = 5, kRows = 41, kCols = 75, kStride = 90;
    const Linear linear(random_weights("f16", {1, kRows, kCols}, rng_), {context()});
    for (const DType dtype : {DType::f16, DType::bf16}) {
        const auto narrow = dtype == DType::f16 ? f32_to_f16 : f32_to_bf16;
        const auto widen = dtype == DType::f16 ? f16_to_f32 : bf16_to_f32;
        Floats x = gaussian(kTokens * kCols, rng_);
        std::vector<uint16_t> halves(kTokens * kStride, 0xFFFF);
        for (size_t i = 0; i < x.size(); ++i) x[i] = widen(halves[i / kCols * kStride + i % kCols] = narrow(x[i]));
        std::vector<uint16_t> got(halves.size(), 0xFFFF);
        std::vector<uint16_t> want = got;
        const Floats y = run(linear, x);
        for (size_t i = 0; i < y.size(); ++i) want[i / kRows * kStride + i % kRows] = narrow(y[i]);
        linear({halves.data(), dtype, kTokens, kCols, kStride}, {got.data(), dtype, kTokens, kRows, kStride});
        EXPECT_EQ(got, want);
    }
}

TEST_P(Products, IndexedOnesEqualDenseOnes) {
    constexpr int64_t kSlots = 3, kRows = 37, kCols = 64;
    const Weights bank = random_weights("q5_0", {4, kRows, kCols}, rng_);
    const Options options{.context = context(), .batch_invariant = true};
    std::vector<Linear> dense;
    dense.reserve(4);
    for (int64_t e = 0; e < 4; ++e)
        dense.emplace_back(Weights{bank.format, {1, kRows, kCols}, bank.expert(e)}, options);
    for (const int64_t tokens : {1, 2100}) {
        Ids ids(tokens * kSlots);
        for (int32_t& id : ids) id = static_cast<int32_t>(rng_() % 5) - 1;
        for (const int64_t slots_per_row : {kSlots, int64_t{1}}) {
            const Floats x = gaussian(tokens * kSlots / slots_per_row * kCols, rng_);
            Floats got = nans(tokens * kSlots * kRows);
            Linear(bank, options)(rows_of(x, kCols), rows_of(ids, kSlots), rows_of(got, kRows));
            for (int64_t slot = 0; slot < std::ssize(ids); ++slot) {
                const auto row = x.begin() + slot / slots_per_row * kCols;
                const Floats want = ids[slot] < 0 ? Floats(kRows) : run(dense[ids[slot]], {row, row + kCols});
                ASSERT_EQ(bits_of(std::span(got).subspan(slot * kRows, kRows)), bits_of(want)) << slot;
            }
        }
    }
}

TEST_P(Products, AGroupEqualsItsMembers) {
    const Options options{context(3)};
    const std::vector<Operand> members = {random_weights("q4_k", {1, 96, 256}, rng_),
                                          random_weights("f16", {1, 7, 256}, rng_).pack(),
                                          random_weights("q6_k", {1, 40, 256}, rng_)};
    const LinearGroup group(members, options);
    for (const int64_t tokens : {0, 1, 2100}) {
        const Floats x = gaussian(tokens * 256, rng_);
        Floats y[] = {nans(tokens * 96), nans(tokens * 7), nans(tokens * 40)};
        group(rows_of(x, 256), std::vector{rows_of(y[0], 96), rows_of(y[1], 7), rows_of(y[2], 40)});
        for (size_t i = 0; i < members.size(); ++i) EXPECT_TRUE(y[i] == run(Linear(members[i], options), x));
    }
}

TEST_P(Products, ExplainNamesTheKernel) {
    if (!on_cpu()) GTEST_SKIP() << "these are the names of CPU kernels";
    const Weights q4 = random_weights("q4_0", {1, 32, 32}, rng_);
    const Weights f16 = random_weights("f16", {1, 32, 32}, rng_);
    EXPECT_EQ(Linear(q4, {context()}).explain(1), GetParam() + " matvec q4_0 x int8, packed");
    EXPECT_EQ(Linear(q4, {context(), Precision::f32}).explain(64), GetParam() + " gemm q4_0 x f32, packed");
    EXPECT_EQ(Linear(f16, {context(), Precision::int8, Kernel::gemm}).explain(1),
              GetParam() + (GetParam() == "amx" ? " gemm f16 x bf16 in tiles, packed" : " gemm f16 x f32, packed"));
    EXPECT_EQ(Linear(f16, {.context = context(), .repack = false}).explain(1),
              GetParam() + " matvec f16 x f32, not repacked, along rows");
}

}  // namespace
}  // namespace moeq::test
