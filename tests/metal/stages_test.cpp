#include <unistd.h>

#include <cstring>
#include <map>

#include "cpp/helpers.hpp"
#include "metal/jobs.hpp"
#include "moe/context.hpp"
#include "moe/plan.hpp"

namespace moeq::test {
namespace {

/// Runs a layer's GEMMs, and keeps what its stages wrote.
class MetalStages : public testing::Test {
  protected:
    static constexpr int kTile = 16;

    void solve(const Problem& problem) {
        const Context context({.device = "metal"});
        context.state().cpu.probe = {kTile, 32, [&](const char* name, std::span<const std::byte> bytes) {
                                         recorded_[name].assign(bytes.begin(), bytes.end());
                                     }};
        problem.solve({context, Precision::f16, Kernel::gemm});
    }
    template <class T>
    std::vector<T> recorded(const char* name) const {
        const std::vector<std::byte>& bytes = recorded_.at(name);
        std::vector<T> values(bytes.size() / sizeof(T));
        std::memcpy(values.data(), bytes.data(), bytes.size());
        return values;
    }

    Rng rng_{1};
    std::map<std::string, std::vector<std::byte>> recorded_;
};

TEST_F(MetalStages, ThePlanIsTheCpusWithMarkedPadding) {
    constexpr int kExperts = 512;
    Problem problem("f16", {kExperts, 1, 1}, 2048, 10, rng_);
    std::ranges::replace(problem.ids, 7, -1);
    std::ranges::replace(problem.ids, 8, 9);
    solve(problem);

    ScratchPool pool;
    const Plan plan(pool, rows_of(problem.ids, 10), ExpertMap(kExperts));
    const cpu::Assignment& on_cpu = plan.assignment();
    Ids counts, slots;
    for (int expert = 0; expert < kExperts; ++expert) {
        const int32_t* first = on_cpu.slot_of_row + on_cpu.expert_begin[expert];
        counts.push_back(on_cpu.expert_begin[expert + 1] - on_cpu.expert_begin[expert]);
        slots.insert(slots.end(), first, first + counts.back());
        slots.resize(round_up(slots.size(), kTile), msl::kPadding);
    }
    EXPECT_TRUE(recorded<int32_t>("plan.counts") == counts);
    EXPECT_TRUE(recorded<int32_t>("plan.slots") == slots);
}

TEST_F(MetalStages, TheGatherGivesTheBitsOfTheCpusQuantizer) {
    constexpr int64_t kCols = 2550, kStride = 2560;
    const Floats sizes = {1, 0, 1e-3F, 1e-20F, 2e4F, 1e30F};
    Problem problem("f16", {3, 1, kCols}, 6 * std::ssize(sizes), 2, rng_);
    for (size_t i = 0; i < problem.x.size(); ++i) problem.x[i] *= sizes[i / kCols % sizes.size()];
    solve(problem);

    const QuantizedActivations want = quantize_activations(rows_of(problem.x, kCols), Precision::f16);
    const auto slots = recorded<int32_t>("plan.slots"), exponents = recorded<int32_t>("inputs.exponents");
    const auto halves = recorded<uint16_t>("inputs");
    ASSERT_EQ(halves.size(), slots.size() * kStride);
    ASSERT_EQ(slots.size() - std::ranges::count(slots, msl::kPadding), problem.ids.size());
    for (size_t row = 0; row < slots.size(); ++row) {
        std::vector<uint16_t> padded(kStride);
        if (slots[row] != msl::kPadding) {
            std::memcpy(padded.data(), &want.codes[slots[row] / 2 * kCols * 2], kCols * 2);
            EXPECT_EQ(std::ldexp(1.0F, exponents[row]), want.row_scales[slots[row] / 2]);
        }
        ASSERT_TRUE(std::ranges::equal(padded, std::span(halves).subspan(row * kStride, kStride))) << row;
    }
}

TEST_F(MetalStages, OffsetsPast32Bits) {
    constexpr int32_t kExperts = 8200, kCols = 4096;
    const Context context({.device = "metal", .partitions = 1});
    const PackedWeights one = f32_weights({1, 32, kCols}, {2}).pack(context);
    Bank sparse = *one.bank();
    sparse.shape.experts = kExperts;
    sparse.memory = {context.state().cpu.team, kExperts, 1, sparse.panel_bytes, "a test"};
    ASSERT_GT(sparse.memory.at(kExperts - 1, 0) - sparse.memory.at(0, 0), int64_t{1} << 32);
    std::memcpy(sparse.memory.at(kExperts - 1, 0), one.bank()->memory.at(0, 0), sparse.panel_bytes);
    if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) <= int64_t{8} << 30) {
        GTEST_SKIP() << "Metal limits a buffer to about half the memory";
    }
    const Floats x(kCols, 1);
    const Ids ids = {kExperts - 1};
    for (const Kernel kernel : {Kernel::matvec, Kernel::gemm}) {
        const Linear linear(PackedWeights(std::make_shared<Bank>(sparse)), {context, Precision::f32, kernel});
        Floats y = nans(32);
        linear(rows_of(x, kCols), rows_of(ids, 1), rows_of(y, 32));
        EXPECT_THAT(y, testing::Each(2 * kCols));
    }
}

}  // namespace
}  // namespace moeq::test
