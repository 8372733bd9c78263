#include "ceilings.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "moe/context.hpp"
#include "support/stopwatch.hpp"

namespace moeq::cli {
namespace {

/// The median rate, in billions a second, of `work(worker)`, which returns how much it did.
template <class Work>
double rate(const cpu::Device& device, int trials, Work work) {
    std::vector<double> rates(trials);
    for (double& measured : rates) {
        std::atomic<int64_t> done = 0;
        const Clock::time_point start = Clock::now();
        device.run(device.threads, [&](int worker) { done += static_cast<int64_t>(work(worker)); });
        measured = static_cast<double>(done) / std::chrono::duration<double, std::nano>(Clock::now() - start).count();
    }
    std::sort(rates.begin(), rates.end());
    return rates[trials / 2];
}

double copy_rate(const gpu::Device& gpu, int trials) {
    constexpr int64_t kFloats = 64 << 20, kCopies = 8;
    const std::shared_ptr<void> memory = gpu.borrow(2 * kFloats * sizeof(float), nullptr);
    const Matrix halves(static_cast<float*>(memory.get()), 2, kFloats);
    std::vector<double> rates(trials + 1);
    for (double& measured : rates) {
        const Clock::time_point start = Clock::now();
        for (int i = 0; i < kCopies; ++i) gpu.copy(halves.slice(i % 2, 1), halves.slice(1 - i % 2, 1), nullptr);
        gpu.wait(nullptr);
        measured = 2.0 * kCopies * kFloats * sizeof(float) /
                   std::chrono::duration<double, std::nano>(Clock::now() - start).count();
    }
    std::sort(rates.begin(), rates.end());
    return rates[(trials + 1) / 2];
}

}  // namespace

CeilingMeter::CeilingMeter(const Context& context)
    : context_(context),
      share_(context.state().gpu ? 4096 : round_up(std::max<size_t>((512 << 20) / context.threads(), 16 << 20), 4096)),
      buffer_(share_ * context.threads(), "measuring the read rate") {
    context.state().cpu.run(context.threads(),
                            [&](int worker) { std::memset(buffer_.data() + worker * share_, 1, share_); });
}

Ceilings CeilingMeter::measure(int trials) const {
    if (const auto& gpu = context_.state().gpu) return {copy_rate(*gpu, trials), 0, 0, 0};
    const cpu::Device& device = context_.state().cpu;
    constexpr int64_t kRounds = 1 << 21;
    const auto spin = [&](cpu::Arithmetic arithmetic) {
        const cpu::ArithmeticKernels* kernels = device.path.matrices[arithmetic];
        if (kernels == nullptr) kernels = device.path.arithmetics[arithmetic];
        return kernels == nullptr ? 0 : rate(device, trials, [&](int) { return kernels->spin(kRounds); });
    };
    const double read = rate(device, trials, [&](int worker) {
        device.path.common->read(buffer_.data() + worker * share_, share_);
        return share_;
    });
    if (context_.state().multiplier) return {read, 0, 0, 0};
    return {read, spin(cpu::kInt8), spin(cpu::kBf16), spin(cpu::kFloat)};
}

}  // namespace moeq::cli
