// What the public interface does not show.

#include "cuda/stages.hpp"

#include <sys/mman.h>

#include <cstring>

#include "cuda/helpers.hpp"
#include "moe/context.hpp"
#include "moe/plan.hpp"

namespace moeq::test {
namespace {

class Stages : public OnEveryPath {};
MOEQ_ON_ONE_GPU(Stages);

template <class T>
std::vector<T> fetch(const T* from, int64_t count) {
    std::vector<T> values(count);
    cuda::runtime::copy(values.data(), from, count * sizeof(T), nullptr);
    cuda::runtime::wait_for_device();
    return values;
}

TEST_P(Stages, ThePlanEqualsThatOfTheCpu) {
    const Context opened = context();
    const Probe probe;
    cuda::Gpu gpu(0, probe);
    for (const auto& [experts, tokens, top_k] : {std::tuple{1, 1, 1}, {7, 33, 3}, {1100, 20, 10}, {3, 4500, 8}}) {
        Ids ids(static_cast<size_t>(tokens) * top_k);
        for (int32_t& id : ids) id = static_cast<int32_t>(rng_() % (experts + 1)) - 1;
        const Plan want(opened.state().plans, rows_of(ids, top_k), ExpertMap(experts));
        const std::span<const int32_t> begin = want.assignment().expert_begin;

        const OnGpu ids_on_gpu(ids, top_k);
        cuda::Stages stages(gpu, ids_on_gpu.matrix(), experts, nullptr, nullptr);
        const auto scratch = gpu.scratch.carve(nullptr, [&](Carver& carver) { stages.carve_plan(carver, 16); });
        stages.run_plan();
        const cuda::Plan& plan = stages.plan();
        const Ids rank = fetch(plan.rank, std::ssize(ids)), first_row = fetch(plan.first_row, experts);
        for (int slot = 0; slot < std::ssize(ids); ++slot) {
            if (ids[slot] < 0) continue;
            ASSERT_EQ(want.assignment().slot(begin[ids[slot]] + rank[slot]), slot);
        }
        Ids covered(experts);
        for (const cuda::Run& run : fetch(plan.runs, fetch(plan.run_count, 1)[0])) {
            EXPECT_EQ(run.first_row, first_row[run.place] + covered[run.place]);
            EXPECT_TRUE(run.first_row % 8 == 0 && run.count <= 16 && run.first_row + run.count <= stages.load().rows());
            covered[run.place] += run.count;
        }
        for (int e = 0; e < experts; ++e) ASSERT_EQ(covered[e], begin[e + 1] - begin[e]);
    }
}

/// HardInputs has the real case, which is too large to emulate. Here three small experts are 2 GiB apart.
TEST_P(Stages, OffsetsPast32Bits) {
    if (!is_emulated()) GTEST_SKIP() << "needs kernels that can read a sparse mapping";
    constexpr int64_t kApart = int64_t{1} << 31;
    const Weights weights = random_weights("fp8_block", {3, 16, 128}, rng_);
    const PackedWeights packed = weights.pack(context());
    const auto& bank = static_cast<const cuda::Resident&>(*packed.bank()->resident);
    auto* sparse = static_cast<uint8_t*>(
        mmap(nullptr, 3 * kApart, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    ASSERT_NE(sparse, MAP_FAILED);
    for (int e = 0; e < 3; ++e) std::memcpy(sparse + e * kApart, bank.view(e).data, bank.layout().place_bytes());

    const Probe probe;
    cuda::Gpu gpu(0, probe);
    const Floats x = gaussian(128, rng_);
    const std::vector<double> want = validation::reference_product(weights, 2, doubles(x));
    const Ids ids = {2};
    for (const Options& options : every_setting()) {
        const cuda::Projection projection(gpu, bank.layout(), {}, cuda::Choices::of(options));
        const cuda::Placed matrix{&projection, bank.layout().view(sparse, kApart)};
        cuda::Stages stages(gpu, rows_of(ids, 1), 3, nullptr, nullptr);
        Floats y = nans(16);
        cuda::Tokens tokens{};
        const auto scratch = gpu.scratch.carve(nullptr, [&](Carver& carver) {
            stages.carve_plan(carver, cuda::kShortestRun);
            tokens = stages.carve_tokens(carver, projection);
        });
        cuda::MatvecJob matvec{};
        cuda::ScatterJob scatter{};
        matvec.x = scatter.x = rows_of(x, 128);
        matvec.out = rows_of(y, 16);
        const cuda::Sums sums{y.data(), 16, 0, 1, nullptr, {}};
        if (options.kernel == Kernel::matvec) {
            stages.run_matvec(matvec, matrix);
        } else {
            stages.run_plan();
            stages.run_scatter(scatter, projection, tokens);
            stages.run_gemm(stages.tiling(projection), tokens, {&matrix, 1}, {&sums, 1});
        }
        cuda::runtime::wait_for_device();
        EXPECT_LT(relative_l2(y, want), 6e-3) << describe(options);
    }
    munmap(sparse, 3 * kApart);
}

TEST_P(Stages, UploadsOfAnySizeArriveWhole) {
    const Context opened = context();
    cuda::Uploader uploader(opened.state().cpu, 1000);
    Ids sent(5000);
    for (int32_t& value : sent) value = static_cast<int32_t>(rng_());
    const OnGpu received(Ids(sent.size()), 1);
    auto* to = reinterpret_cast<uint8_t*>(received.data());
    for (const auto& [first, end] : {std::pair{4000, 5000}, {0, 1}, {1, 100}, {3000, 4000}, {100, 3000}}) {
        uploader.send(to + 4 * first, &sent[first], 4 * (end - first));
    }
    uploader.flush();
    EXPECT_EQ(received.get(uploader.stream()), sent);
}

}  // namespace
}  // namespace moeq::test
