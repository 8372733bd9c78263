#include "cuda/self_test.hpp"

#include <cstdio>
#include <random>

#include "cuda/linear.hpp"

namespace moeq::cuda {
namespace {

/// Long enough to go round every ring.
constexpr Shape kShape{1, panels::kPanelRows, (kMostWeightStages + 1) * kChunkCols};
constexpr Features kPlain{false, false, false};
constexpr int64_t kTokens = kGroupRows + 1;

/// One product, and what the plain kernel makes of it.
class Trial {
  public:
    Trial(Gpu& gpu, const Workers& host, Format format, Precision precision) : gpu_(gpu), precision_(precision) {
        std::minstd_rand random(1);  // NOLINT(cert-msc*)
        Bank bank;
        bank.format = format;
        bank.kernels = &format.info();
        bank.shape = kShape;
        bank.panel_bytes = kShape.rows * format.row_bytes(kShape.cols);
        bank.memory = {host.team, 1, 1, bank.panel_bytes, "a self-test"};
        // Without its bit 6, no byte makes a float that is large or NaN.
        std::generate_n(bank.memory.at(0, 0), bank.panel_bytes, [&] { return random() & 0xBF; });
        gpu.features = kPlain;
        Uploader uploader(host, bank.panel_bytes);
        weights_ = std::make_shared<const Resident>(nullptr, gpu, uploader, bank);

        std::vector<float> x(kTokens * kShape.cols);
        std::ranges::generate(x, [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
        x_ = upload(std::as_bytes(std::span(x)));
        plain_ = multiply(kPlain);
    }

    bool passes(const Features& features) const {
        constexpr double kRounding = 0.02;
        const std::vector<float> got = multiply(features);
        double error = 0, norm = 0;
        for (size_t i = 0; i < got.size(); ++i) {
            error += (got[i] - plain_[i]) * (got[i] - plain_[i]);
            norm += plain_[i] * plain_[i];
        }
        return error < kRounding * kRounding * norm;
    }

  private:
    std::vector<float> multiply(const Features& features) const {
        gpu_.features = features;
        std::vector<float> y(kTokens * kShape.rows);
        const runtime::Memory on_gpu = upload(std::as_bytes(std::span(y)));
        const Matrix out(on_gpu.get(), DType::f32, kTokens, kShape.rows);
        Linear(gpu_, {weights_}, {precision_, Kernel::gemm, true})
            .run({x_.get(), DType::f32, kTokens, kShape.cols}, {}, {&out, 1}, {});
        copy_matrix({y.data(), kTokens, kShape.rows}, out, nullptr);
        runtime::wait_for(runtime::Stream{});
        return y;
    }

    Gpu& gpu_;
    Precision precision_;
    std::shared_ptr<const Resident> weights_;
    runtime::Memory x_;
    std::vector<float> plain_;
};

}  // namespace

void keep_working_features(Gpu& gpu, const Workers& host) {
    if (gpu.architecture < 90) return;
    const Features allowed = gpu.features;
    // On a Gpu of their own, which keeps no scratch and shows a probe nothing.
    const Probe none;
    Gpu tried(gpu.index, none);
    const Trial trials[] = {{tried, host, "q8_0", Precision::automatic},
                            {tried, host, "q8_0", Precision::int8},
                            {tried, host, "f8_e4m3", Precision::fp8}};
    // The cheapest loss first. With none of the three, the kernels are the plain ones.
    for (int lost = 0; lost < 8; ++lost) {
        gpu.features = {.wgmma = allowed.wgmma && (lost & 2) == 0,
                        .bulk_copies = allowed.bulk_copies && (lost & 4) == 0,
                        .dependent_launch = allowed.dependent_launch && (lost & 1) == 0};
        if (std::ranges::all_of(trials, [&](const Trial& trial) { return trial.passes(gpu.features); })) break;
    }
    if (gpu.features.missing() == allowed.missing()) return;
    std::fprintf(stderr, "moeq: the fastest kernels failed their self-test on %s, so it runs more slowly, without %s\n",
                 gpu.properties.name.c_str(), gpu.features.missing().c_str());
}

}  // namespace moeq::cuda
