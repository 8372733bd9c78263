#include "moe/context.hpp"

#include <map>
#include <mutex>

#include "cpu/dispatch.hpp"
#include "cpu/projection.hpp"
#include "support/names.hpp"
#include "support/system.hpp"

namespace moeq {
namespace {

constexpr int kMaxThreads = 1024;

/// Whether this build has the device. A name that is no device's is an error.
bool has_device(std::string_view device) {
    constexpr Named<bool> kDevices[] = {{"cpu", true}, {"cuda", false}, {"metal", false}};
    return find_named(kDevices, device.starts_with("cuda:") ? "cuda" : device, "device").value;
}

/// Checks the options, and returns the thread count that they mean.
int resolve_threads(const ContextOptions& options) {
    require(options.threads >= 0 && options.threads <= kMaxThreads, "threads must be from 1 to ", kMaxThreads,
            ", or 0 for the default, not ", options.threads);
    require(options.partitions >= 0, "partitions must not be negative, and is ", options.partitions);
    if (!has_device(options.device)) {
        fail(Status::unsupported, "device ", quote(options.device), " is not in this build, which has: cpu");
    }
    if (options.partitions > 1) {
        fail(Status::unsupported, "partitions is ", options.partitions, ", and this build runs one");
    }
    static const int cores = std::min(usable_cores(allowed_cpus()), kMaxThreads);
    return options.threads != 0 ? options.threads : cores;
}

}  // namespace

Context::Context() : Context(shared({})) {}

Context::Context(const ContextOptions& options)
    : state_(new State{.cpu{cpu::choose_path(options.isa), resolve_threads(options), options.executor}}) {}

Context Context::shared(const ContextOptions& options) {
    require(!options.executor, "a context with an executor cannot be shared by its options: construct it");
    static std::mutex mutex;
    static std::map<std::pair<int, const cpu::Path*>, Context> contexts;
    const std::pair key(resolve_threads(options), &cpu::choose_path(options.isa));
    const std::lock_guard lock(mutex);
    return contexts.try_emplace(key, options).first->second;
}

int Context::threads() const { return state_->cpu.threads; }

// NOLINTBEGIN(readability-convert-member-functions-to-static): properties of a context, with one possible value
int Context::partitions() const { return 1; }

const char* Context::device() const { return "cpu"; }
// NOLINTEND(readability-convert-member-functions-to-static)

const char* Context::isa() const { return state_->cpu.path.name; }

int64_t Context::scratch_bytes() const {
    return static_cast<int64_t>(state_->cpu.scratch.bytes() + state_->plans.bytes() + state_->routing.bytes());
}

const char* version() { return MOEQ_VERSION; }

std::vector<std::string> isas() {
    std::vector<std::string> names;
    for (const cpu::Path* path : cpu::runnable_paths()) names.emplace_back(path->name);
    return names;
}

bool supports(Format format, std::string_view device) {
    return has_device(device) && cpu::product_kernel(cpu::choose_path(""), cpu::kFloat, format.info()) != nullptr;
}

}  // namespace moeq
