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
double rate(const cpu::Device& device, Work work) {
    constexpr int kRepeats = 9;
    double rates[kRepeats];
    for (double& measured : rates) {
        std::atomic<int64_t> done = 0;
        const Clock::time_point start = Clock::now();
        device.run(device.threads, [&](int worker) { done += static_cast<int64_t>(work(worker)); });
        measured = static_cast<double>(done) / std::chrono::duration<double, std::nano>(Clock::now() - start).count();
    }
    std::sort(rates, rates + kRepeats);
    return rates[kRepeats / 2];
}

}  // namespace

Ceilings measure_ceilings(const Context& context) {
    const cpu::Device& device = context.state().cpu;
    const size_t share = round_up(std::max<size_t>((512 << 20) / device.threads, 16 << 20), 4096);
    const Pages buffer(share * device.threads, "measuring the read rate");
    device.run(device.threads, [&](int worker) { std::memset(buffer.data() + worker * share, 1, share); });

    constexpr int64_t kRounds = 1 << 21;
    const auto spin = [&](cpu::Arithmetic arithmetic) {
        return rate(device, [&](int) { return device.path.arithmetics[arithmetic].spin(kRounds); });
    };
    const double read = rate(device, [&](int worker) {
        device.path.read(buffer.data() + worker * share, share);
        return share;
    });
    return {read, spin(cpu::kInt8), spin(cpu::kFloat)};
}

}  // namespace moeq::cli
