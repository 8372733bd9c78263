#include <algorithm>

#include "formats/registry.hpp"
#include "formats/scalars.hpp"
#include "helpers.hpp"

namespace moeq::test {
namespace {

using validation::reference_product;

class Products : public OnEveryPath {};
MOEQ_ON_EVERY_PATH(Products);

/// What int8 makes of the activations: a scale for each 32.
std::vector<double> rounded_to_int8(const Floats& x) {
    std::vector<double> rounded;
    for (auto block = x.begin(); block != x.end(); block += 32) {
        const auto [least, most] = std::minmax_element(block, block + 32);
        const float range = std::max(-*least, *most);
        for (const float v : std::span(block, 32)) rounded.push_back(std::nearbyint(v * (127 / range)) * (range / 127));
    }
    return rounded;
}

/// The error against a reference that rounds x to the type that the kernel names.
double error_rounded_alike(const Weights& weights, const Options& options, Floats x) {
    const Linear linear(weights, options);
    const Floats y = run(linear, x);
    const Precision precision = validation::precision_in(linear.explain(1));
    for (float& v : x) v = precision == Precision::bf16 ? bf16_to_f32(f32_to_bf16(v)) : v;
    return relative_l2(y,
                       reference_product(weights, 0, precision == Precision::int8 ? rounded_to_int8(x) : doubles(x)));
}

TEST_P(Products, MatchAReferenceThatRoundsAlikeAtEveryTokenCount) {
    for (const Format format : formats()) {
        const Weights weights = random_weights(format, {1, 70, 768}, rng_);
        for (const int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 8, 11, 15, 80}) {
            const Floats x = gaussian(tokens * 768, rng_);
            for (const Options& options : every_setting()) {
                ASSERT_LT(error_rounded_alike(weights, options, x), 1e-5)
                    << format.name() << ", " << tokens << " tokens, " << describe(options);
            }
        }
    }
}

TEST_P(Products, KeepTheirAccuracyWithOutlierChannels) {
    constexpr int64_t kCols = 4096;
    Floats x = gaussian(16 * kCols, rng_);
    for (size_t i = 0; i < x.size(); ++i) x[i] *= i % kCols % 200 == 17 ? 50 : 1;
    for (const Format format : formats()) {
        const Weights weights = random_weights(format, {1, 128, kCols}, rng_);
        const Floats y = run(Linear(weights, {context(), Precision::int8}), x);
        EXPECT_LT(relative_l2(y, reference_product(weights, 0, doubles(x))), 1.4e-2) << format.name();
    }
}

TEST_P(Products, StayAccurateOnVeryLongRows) {
    const Weights weights = random_weights("bf16", {1, 32, 1 << 17}, rng_);
    const Floats x = gaussian(1 << 17, rng_);
    for (const Options& options : every_setting()) EXPECT_LT(error_rounded_alike(weights, options, x), 1e-5);
}

TEST_P(Products, ApplyBlockScalesOfAnySizeWithRaggedEdges) {
    Weights weights = random_weights("fp8_block", {1, 150, 333}, rng_);
    const Floats x = gaussian(int64_t{9} * 333, rng_);
    for (const BlockShape block : {BlockShape{32, 32}, {128, 64}, {64, 256}}) {
        const Floats scales = gaussian(ceil_div(int64_t{150}, block.rows) * ceil_div(333, block.cols), rng_);
        weights.block = block;
        weights.scales = scales;
        for (const Options& options : every_setting()) {
            EXPECT_LT(relative_l2(run(Linear(weights, options), x), reference_product(weights, 0, doubles(x))), 1e-5);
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
    const Options options{context()};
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
    const Weights q4 = random_weights("q4_0", {1, 32, 32}, rng_);
    const Weights f16 = random_weights("f16", {1, 32, 32}, rng_);
    EXPECT_EQ(Linear(q4, {context()}).explain(1), GetParam() + " matvec q4_0 x int8, packed");
    EXPECT_EQ(Linear(q4, {context(), Precision::f32}).explain(64), GetParam() + " gemm q4_0 x f32, packed");
    EXPECT_EQ(Linear(f16, {context(), Precision::int8, Kernel::gemm}).explain(1),
              GetParam() + " gemm f16 x f32, packed");
    EXPECT_EQ(Linear(f16, {.context = context(), .repack = false}).explain(1),
              GetParam() + " matvec f16 x f32, not repacked, along rows");
}

}  // namespace
}  // namespace moeq::test
