#include "support/system.hpp"

#include <fcntl.h>
#include <omp.h>
#include <sched.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/resource.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <set>
#include <string>
#include <thread>

#include "moeq/memory.hpp"
#include "support/arithmetic.hpp"
#include "support/errors.hpp"
#include "support/names.hpp"

namespace moeq {
namespace {

namespace fs = std::filesystem;

/// The number at `position` in a file of numbers. "max", a negative number and a missing file all give nothing.
std::optional<int64_t> read_number(const fs::path& file, int position = 0) {
    std::ifstream in(file);
    int64_t value = -1;
    for (int i = 0; i <= position; ++i) in >> value;
    return in && value >= 0 ? std::optional(value) : std::nullopt;
}

/// The number after `key` at the start of a line.
std::optional<int64_t> read_entry(const fs::path& file, std::string_view key) {
    std::ifstream in(file);
    std::string name;
    int64_t value = 0;
    for (std::string rest; in >> name >> value && std::getline(in, rest);) {
        if (name == key) return value;
    }
    return std::nullopt;
}

/// The folders of the process's cgroup and of its ancestors, in version 2 and in version 1's `controller`.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
    std::vector<fs::path> folders;
    std::ifstream in(root / "proc/self/cgroup");
    std::string id;
    std::string controllers;
    std::string group;
    while (std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, group)) {
        if (!controllers.empty() && concat(",", controllers, ",").find("," + controller + ",") == std::string::npos) {
            continue;
        }
        folders.push_back(root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller));
        for (const fs::path& part : fs::path(group).relative_path()) folders.push_back(folders.back() / part);
    }
    return folders;
}

}  // namespace

std::string cpu_name() {
#ifdef __APPLE__
    char name[256] = {};
    size_t size = sizeof name - 1;
    if (sysctlbyname("machdep.cpu.brand_string", name, &size, nullptr, 0) == 0) return name;
#endif
    std::ifstream in("/proc/cpuinfo");
    for (std::string line; std::getline(in, line);) {
        if (line.starts_with("model name")) return line.substr(line.find(": ") + 2);
    }
    return "unknown";
}

std::vector<int> allowed_cpus() {
    std::vector<int> cpus;
    // OMP_PROC_BIND and OMP_PLACES pin the main thread at start-up, and then only OpenMP remembers the mask.
    for (int place = 0; place < omp_get_num_places(); ++place) {
        const size_t known = cpus.size();
        cpus.resize(known + omp_get_place_num_procs(place));
        omp_get_place_proc_ids(place, cpus.data() + known);
    }
    if (!cpus.empty()) return cpus;
#ifdef __linux__
    cpu_set_t mask[8];  // 8192 CPUs, the kernel's own limit
    if (sched_getaffinity(getpid(), sizeof mask, mask) == 0) {
        for (int cpu = 0; cpu < 8 * CPU_SETSIZE; ++cpu) {
            if (CPU_ISSET_S(cpu, sizeof mask, mask)) cpus.push_back(cpu);
        }
        return cpus;
    }
#endif
    cpus.resize(std::thread::hardware_concurrency());
    std::iota(cpus.begin(), cpus.end(), 0);
    return cpus;
}

void release_affinity() {
#ifdef __linux__
    if (omp_get_num_places() == 0) return;
    cpu_set_t mask[8] = {};
    for (const int cpu : allowed_cpus()) CPU_SET_S(cpu, sizeof mask, mask);
    sched_setaffinity(0, sizeof mask, mask);
#endif
}

void become_prompt_helper() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    release_affinity();
#ifdef __linux__
    // The kernel's sched_attr. From Linux 6.12 on, a thread with a short slice displaces one with a longer as it wakes.
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice, deadline, period;
    } wanted{sizeof wanted, SCHED_OTHER, 0, getpriority(PRIO_PROCESS, 0), 0, 100'000, 0, 0};
    if (sched_getscheduler(0) == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &wanted, 0);
#endif
}

int usable_cores(std::span<const int> cpus, const fs::path& root) {
    std::set<int64_t> cores;  // each by the first of its logical CPUs
    for (const int cpu : cpus) {
        const fs::path siblings = root / concat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list");
        cores.insert(read_number(siblings).value_or(cpu));
    }
    auto count = static_cast<int64_t>(cores.size());
    const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
        if (quota && period && *period > 0) count = std::min(count, ceil_div(*quota, *period));
    };
    for (const fs::path& folder : cgroup_folders(root, "cpu")) {
        limit(read_number(folder / "cpu.max"), read_number(folder / "cpu.max", 1));
        limit(read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us"));
    }
    return static_cast<int>(std::max<int64_t>(count, 1));
}

int default_threads() {
    // Not omp_get_max_threads, which counts logical CPUs if the variable is unset or wrong. A list's first is ours.
    const char* text = std::getenv("OMP_NUM_THREADS");
    char* end = nullptr;
    int64_t asked = text != nullptr ? std::strtoll(text, &end, 10) : 0;
    if (asked > 0 && !trimmed(end).empty() && !trimmed(end).starts_with(',')) asked = 0;
    return static_cast<int>(
        std::min<int64_t>(asked > 0 ? asked : usable_cores(allowed_cpus()), omp_get_thread_limit()));
}

int local_ranks() {
    for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"}) {
        if (const char* text = std::getenv(name))
            return static_cast<int>(std::clamp(std::strtol(text, nullptr, 10), 1L, 1024L));
    }
    return 1;
}

std::optional<int64_t> available_memory(const fs::path& root) {
    const std::optional<int64_t> kibibytes = read_entry(root / "proc/meminfo", "MemAvailable:");
    if (!kibibytes) return std::nullopt;
    int64_t available = *kibibytes * 1024;
    for (const fs::path& folder : cgroup_folders(root, "memory")) {
        // The page cache counts against a limit but gives way, so only anonymous memory is taken.
        const auto limit = [&](const char* file, const char* anonymous) {
            if (const auto most = read_number(folder / file)) {
                available = std::min(available, *most - read_entry(folder / "memory.stat", anonymous).value_or(0));
            }
        };
        limit("memory.max", "anon");
        limit("memory.limit_in_bytes", "total_rss");
    }
    return std::max<int64_t>(available, 0);
}

ThreadTimes thread_times(const char* file) {
    const int descriptor = open(file, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return {};
    char text[64] = {};
    const bool is_read = read(descriptor, text, sizeof text - 1) > 0;
    close(descriptor);
    if (!is_read) return {};
    char* rest = nullptr;
    const std::chrono::nanoseconds ran(std::strtoll(text, &rest, 10));
    return {ran, std::chrono::nanoseconds(std::strtoll(rest, nullptr, 10))};
}

std::optional<int64_t> spare_memory() { return available_memory(); }

// Widened, it then takes at most 62%, and the rest is for its attention cache and for other programs.
bool has_room_to_widen(int64_t model_bytes, std::optional<int64_t> spare) {
    return spare && model_bytes <= *spare / 5 * 2;
}

}  // namespace moeq
