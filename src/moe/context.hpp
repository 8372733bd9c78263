#pragma once

#include "cpu/device.hpp"
#include "gpu/device.hpp"
#include "moe/submission.hpp"
#include "moeq/context.hpp"
#include "moeq/expert_cache.hpp"
#include "moeq/options.hpp"
#include "support/scratch.hpp"

namespace moeq {

/// A layer holds routing scratch while its experts hold a plan and the device its own: hence a pool for each.
struct Context::State {
    cpu::Device cpu;
    ScratchPool plans = {};
    ScratchPool routing = {};
    ScratchPool waves = {};
    std::optional<ExpertCache> cache = {};             ///< With a ram_budget.
    std::shared_ptr<gpu::Multiplier> multiplier = {};  ///< Null on the CPU.
    std::shared_ptr<gpu::Device> gpu = {};             ///< The same, if it has memory of its own.
    std::optional<Context> for_routing = {};           ///< The CPU, if it has not.
    SubmissionQueue queue = {};

    /// Queues `run(call)`, with the mask as it is now.
    Pending submit(const CallOptions& call, std::function<void(const CallOptions&)> run);
};

}  // namespace moeq
