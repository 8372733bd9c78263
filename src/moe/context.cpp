#include "moe/context.hpp"

#include <charconv>
#include <map>

#include "cpu/dispatch.hpp"
#include "cpu/projection.hpp"
#include "support/lasting.hpp"
#include "support/names.hpp"
#include "support/system.hpp"

namespace moeq {
namespace {

constexpr int kMaxThreads = 1024;

enum class DeviceKind { cpu, cuda, metal };

struct DeviceName {
    DeviceKind kind;
    int index = 0;

    auto operator<=>(const DeviceName&) const = default;
};

/// A name that is no device's is an error.
DeviceName parse_device(std::string_view device) {
    constexpr Named<DeviceKind> kKinds[] = {
        {"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}, {"metal", DeviceKind::metal}};
    constexpr std::string_view kNumbered = "cuda:";
    if (!same_name(device.substr(0, kNumbered.size()), kNumbered)) return {find_named(kKinds, device, "device").value};
    DeviceName name{DeviceKind::cuda};
    const auto [end, error] =
        std::from_chars(device.data() + kNumbered.size(), device.data() + device.size(), name.index);
    require(error == std::errc() && end == device.data() + device.size() && name.index >= 0, "device ", quote(device),
            " must end in the number of a GPU");
    return name;
}

gpu::Placement& placement_of(const Context::State& state) {
    gpu::Placement* placement = state.gpu ? state.gpu->placement() : nullptr;
    if (placement == nullptr) fail(Status::invalid_argument, "this context has no vram_budget");
    return *placement;
}

/// Checks the options, and returns the thread count that they mean.
int resolve_threads(const ContextOptions& options) {
    require(options.threads >= 0 && options.threads <= kMaxThreads, "threads must be from 1 to ", kMaxThreads,
            ", or 0 for the default, not ", options.threads);
    require(options.partitions >= 0 && options.partitions <= kMaxPartitions, "partitions must be from 1 to ",
            kMaxPartitions, ", or 0 for the default, not ", options.partitions);
    const DeviceKind kind = parse_device(options.device).kind;
    require(!options.vram_budget || kind != DeviceKind::cpu, "vram_budget is set, and the device is the CPU");
    require(!options.vram_budget || kind != DeviceKind::metal, "vram_budget is set, and Metal shares the CPU's memory");
    require(options.vram_budget.value_or(0) >= 0 && options.stream_tokens >= 0,
            "vram_budget and stream_tokens must not be negative");
    require(!options.ram_budget || kind == DeviceKind::cpu, "ram_budget is set, and only the CPU streams experts");
    require(options.vram_budget || options.stream_tokens == 0, "stream_tokens is set, and there is no vram_budget");
    static const int usual = std::min(default_threads(), kMaxThreads);
    return options.threads != 0 ? options.threads : usual;
}

Team make_team(const ContextOptions& options) {
    Team team(resolve_threads(options), options.partitions, numa_nodes());
    team.settle(numa_nodes());
    return team;
}

}  // namespace

Pending Context::State::submit(const CallOptions& call, std::function<void(const CallOptions&)> run) {
    return queue.submit([this, call, run = std::move(run), mask = std::vector(call.mask.begin(), call.mask.end())] {
        run({call.stream, call.times, mask});
        if (gpu) gpu->wait(call.stream);
    });
}

Context::Context() : Context(shared({})) {}

// NOLINTNEXTLINE(misc-no-recursion): once, for the CPU beside Metal
Context::Context(const ContextOptions& options)
    : state_(new State{
          .cpu{{make_team(options), options.executor, options.steady_threads}, cpu::choose_path(options.isa)}}) {
    if (options.ram_budget) state_->cache.emplace(options.ram_budget);
    if (const DeviceName name = parse_device(options.device); name.kind == DeviceKind::cuda) {
        state_->multiplier = state_->gpu = gpu::open_cuda(name.index, options, state_->cpu, state_->cpu.probe);
    } else if (name.kind == DeviceKind::metal) {
        state_->multiplier = gpu::open_metal(state_->cpu.probe);
        ContextOptions on_cpu = options;
        on_cpu.device = "cpu";
        state_->for_routing = Context(on_cpu);
    }
}

Context Context::shared(const ContextOptions& options) {
    require(!options.executor, "a context with an executor cannot be shared by its options: construct it");
    require(!options.vram_budget, "a context with a vram_budget cannot be shared by its options: construct it");
    require(!options.ram_budget, "a context with a ram_budget cannot be shared by its options: construct it");
    static auto& contexts = lasting(std::map<std::tuple<int, int, const cpu::Path*, DeviceName, bool>, Context>());
    const int threads = resolve_threads(options);
    const int partitions = Team::partitions_for(threads, options.partitions, numa_nodes());
    const std::tuple key(threads, partitions, &cpu::choose_path(options.isa), parse_device(options.device),
                         options.steady_threads);
    if (const auto lock = ForkSafeMutex<Context>::lock(); contexts.contains(key)) return contexts.at(key);
    const Context made(options);  // not under the lock, since a GPU takes seconds to open
    const auto lock = ForkSafeMutex<Context>::lock();
    return contexts.try_emplace(key, made).first->second;
}

int Context::threads() const { return state_->cpu.threads; }

int Context::partitions() const { return state_->cpu.team.partitions(); }

const char* Context::device() const { return state_->multiplier ? state_->multiplier->name().c_str() : "cpu"; }

const char* Context::isa() const { return state_->cpu.path.name; }

int64_t Context::scratch_bytes() const {
    return static_cast<int64_t>(state_->cpu.scratch.bytes() + state_->plans.bytes() + state_->routing.bytes() +
                                state_->waves.bytes()) +
           (state_->multiplier ? state_->multiplier->scratch_bytes() : 0);
}

bool Context::take_bad_id_flag() const { return state_->gpu && state_->gpu->take_bad_id_flag(); }

std::optional<CacheStats> Context::cache_stats() const {
    return state_->cache ? std::optional(state_->cache->stats()) : std::nullopt;
}

PerExpert Context::routing_counts() const { return placement_of(*state_).routing_counts(); }

void Context::set_routing_counts(const PerExpert& counts) const { placement_of(*state_).set_routing_counts(counts); }

void Context::rebalance() const { placement_of(*state_).rebalance(); }

PerExpert Context::resident_experts() const { return placement_of(*state_).resident_experts(); }

const char* version() { return MOEQ_VERSION; }

std::vector<std::string> isas() {
    std::vector<std::string> names;
    for (const cpu::Path* path : cpu::runnable_paths()) names.emplace_back(path->name);
    return names;
}

std::vector<std::string> devices() {
    std::vector<std::string> names = {"cpu"};
    for (int index = 0, count = gpu::cuda_device_count(); index < count; ++index)
        names.push_back(concat("cuda:", index));
    if (gpu::has_metal_device()) names.emplace_back("metal");
    return names;
}

bool supports(Format format, std::string_view device) {
    const DeviceKind kind = parse_device(device).kind;
    if (kind != DeviceKind::cpu) return kind == DeviceKind::cuda ? gpu::cuda_is_built() : gpu::metal_is_built();
    return cpu::product_kernel(cpu::choose_path(""), cpu::kFloat, format.info()) != nullptr;
}

}  // namespace moeq
