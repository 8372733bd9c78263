// src/cuda/runtime.hpp for the host. A stream does its work only when something waits for it, which is as late as CUDA
// allows, so a missing wait or event shows as a wrong result.

#include "cuda/runtime.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "cuda/machine.hpp"
#include "emulation/copies.hpp"
#include "emulation/streams.hpp"
#include "emulation/threads.hpp"
#include "support/errors.hpp"
#include "support/stopwatch.hpp"

namespace moeq::cuda::runtime {
namespace {

constexpr size_t kMemoryBytes = size_t{2} << 30;
constexpr int kUsualSharedBytes = 48 << 10;

using Task = std::function<void()>;

struct Queue {
    std::deque<Task> tasks;
    /// Shared by the streams that have joined a capture. A graph runs in the order of its recording.
    std::shared_ptr<std::vector<Task>> graph;
};

struct Mark {
    Stream stream;
    std::optional<Clock::time_point> reached = {};
    std::shared_ptr<std::vector<Task>> graph = {};
};

struct Allocation {
    size_t bytes;
    bool pinned;
};

std::recursive_mutex mutex;
std::map<Stream, Queue> queues;
std::map<const uint8_t*, Allocation, std::greater<>> allocations;
std::map<AnyKernel, int> allowed_shared_bytes;

void check_device() {
    if (test::faults.device_is_lost) fail(Status::unsupported, "CUDA: unspecified launch failure");
}

void enqueue(Stream stream, Task task) {
    const std::lock_guard lock(mutex);
    Queue& queue = queues[stream];
    queue.graph ? queue.graph->push_back(std::move(task)) : queue.tasks.push_back(std::move(task));
}

void run_until(Stream stream, const std::function<bool()>& enough) {
    const std::lock_guard lock(mutex);
    for (std::deque<Task>& tasks = queues[stream].tasks; !tasks.empty() && !enough();) {
        const Task task = std::move(tasks.front());
        tasks.pop_front();
        task();
    }
}

void run_everything() {
    const std::lock_guard lock(mutex);
    for (const auto& entry : queues) run_until(entry.first, [] { return false; });
}

void reach(const std::shared_ptr<Mark>& mark) {
    if (mark) run_until(mark->stream, [&] { return mark->reached.has_value(); });
}

std::shared_ptr<Mark>& last_mark(const Event& event) { return *static_cast<std::shared_ptr<Mark>*>(event.get()); }

const Allocation* find(const void* pointer) {
    const std::lock_guard lock(mutex);
    const auto* byte = static_cast<const uint8_t*>(pointer);
    const auto found = allocations.lower_bound(byte);
    return found != allocations.end() && byte < found->first + found->second.bytes ? &found->second : nullptr;
}

/// Full of NaN.
Memory take(size_t bytes, bool pinned, const char* purpose) {
    static constexpr std::align_val_t kAlignment{256};
    if (bytes == 0) return {};
    check_device();
    int& left = test::faults.allocations_left;
    if (bytes > kMemoryBytes || std::exchange(left, std::max(left - 1, -1)) == 0) {
        fail(Status::out_of_memory, "cannot allocate ", bytes, " bytes of GPU memory for ", purpose);
    }
    auto* memory = static_cast<uint8_t*>(std::memset(operator new(bytes, kAlignment), 0xFF, bytes));
    const std::lock_guard lock(mutex);
    allocations[memory] = {bytes, pinned};
    return {memory, [](uint8_t* held) {
                const std::lock_guard also(mutex);
                allocations.erase(held);
                operator delete(held, kAlignment);
            }};
}

/// Freeing waits for the device.
Memory freed_in_order(const Memory& memory) {
    return {memory.get(), [memory](uint8_t* /*held*/) { run_everything(); }};
}

}  // namespace

int device_count(std::string& /*why*/) { return 1; }

/// Few processors, so that blocks take several pieces of work each.
Properties properties(int /*device*/) {
    const int kibibytes = emulation::architecture == 90 ? 228 : (emulation::architecture == 80 ? 164 : 100);
    return {concat("emulated sm_", emulation::architecture), 3, kibibytes << 10, (kibibytes - 1) << 10};
}

int architecture_of(AnyKernel /*kernel*/) { return emulation::architecture; }

void allow_shared_bytes(AnyKernel kernel, int bytes) {
    const std::lock_guard lock(mutex);
    allowed_shared_bytes[kernel] = bytes;
}

UseDevice::UseDevice(int device) : device_(device) {}

UseDevice::~UseDevice() { previous_ = device_; }

Memory allocate(size_t bytes, const char* purpose) { return freed_in_order(take(bytes, false, purpose)); }

Memory allocate_pinned(size_t bytes, const char* purpose) { return freed_in_order(take(bytes, true, purpose)); }

std::shared_ptr<void> pin(const void* pages, size_t bytes) {
    const std::lock_guard lock(mutex);
    auto* memory = static_cast<uint8_t*>(const_cast<void*>(pages));
    if (test::faults.pinning_is_refused || find(pages) != nullptr) return {};
    allocations[memory] = {bytes, true};
    return {memory, [](uint8_t* held) {
                const std::lock_guard also(mutex);
                allocations.erase(held);
            }};
}

Memory allocate_on(Stream stream, size_t bytes) {
    const Memory memory = take(bytes, false, "a copy of an argument");
    return {memory.get(), [memory, stream](uint8_t* /*held*/) { enqueue(stream, [memory] {}); }};
}

int device_of(const void* pointer) { return find(pointer) != nullptr && !find(pointer)->pinned ? 0 : -1; }

void copy(void* to, const void* from, size_t bytes, Stream stream) {
    copy_rows(to, bytes, from, bytes, bytes, 1, stream);
}

void copy_rows(void* to, size_t to_stride, const void* from, size_t from_stride, size_t bytes, size_t rows,
               Stream stream) {
    check_device();
    const void* last = static_cast<const uint8_t*>(from) + (rows - 1) * from_stride + bytes - 1;
    require(bytes == 0 || find(from) == find(last), "CUDA: a copy leaves its allocation");
    enqueue(stream, [=] {
        for (size_t row = 0; row < rows; ++row) {
            std::memcpy(static_cast<uint8_t*>(to) + row * to_stride,
                        static_cast<const uint8_t*>(from) + row * from_stride, bytes);
        }
    });
    // CUDA is done with pageable memory when the call returns.
    if (find(to) == nullptr || find(from) == nullptr) run_until(stream, [] { return false; });
}

std::shared_ptr<void> make_stream() { return std::make_shared<char>(); }

bool is_per_thread(Stream /*stream*/) { return false; }

bool is_capturing(Stream stream) {
    const std::lock_guard lock(mutex);
    return queues[stream].graph != nullptr;
}

bool is_idle(Stream stream) {
    const std::lock_guard lock(mutex);
    return queues[stream].tasks.empty();
}

void begin_capture(Stream stream) { queues[stream].graph = std::make_shared<std::vector<Task>>(); }

std::function<void(Stream)> end_capture(Stream stream) {
    const auto tasks = queues[stream].graph;
    for (auto& entry : queues) entry.second.graph.reset();
    return [tasks](Stream launched_on) {
        for (const Task& task : *tasks) enqueue(launched_on, task);
    };
}

std::function<void()> capture(Stream stream, const std::function<void()>& work) {
    begin_capture(stream);
    try {
        work();
    } catch (...) {
        end_capture(stream);
        throw;
    }
    return std::bind_front(end_capture(stream), stream);
}

void call_on_host(void (*function)(void*), void* argument, Stream stream) {
    enqueue(stream, [=] { function(argument); });
}

Event make_event(bool /*timed*/) { return std::make_shared<std::shared_ptr<Mark>>(); }

void record(const Event& event, Stream stream) {
    const std::lock_guard lock(mutex);
    const auto mark = last_mark(event) = std::make_shared<Mark>(Mark{stream, {}, queues[stream].graph});
    if (!mark->graph) enqueue(stream, [mark] { mark->reached = Clock::now(); });
}

void order_after(const Event& event, Stream stream) {
    const std::lock_guard lock(mutex);
    if (const std::shared_ptr<Mark> mark = last_mark(event); mark && mark->graph) {
        queues[stream].graph = mark->graph;
    } else {
        enqueue(stream, [mark] { reach(mark); });
    }
}

void wait_for(const Event& event) { reach(last_mark(event)); }

void wait_for(Stream stream) {
    check_device();
    if (is_capturing(stream)) fail(Status::unsupported, "CUDA: a stream that is being captured cannot be waited for");
    run_until(stream, [] { return false; });
}

void wait_for_device() { run_everything(); }

double seconds_between(const Event& earlier, const Event& later) {
    const auto &first = last_mark(earlier)->reached, &second = last_mark(later)->reached;
    if (!first || !second) fail(Status::unsupported, "CUDA: an event is not ready");
    return std::chrono::duration<double>(*second - *first).count();
}

void launch(const Launch& launch, const Bound& bound) {
    const std::lock_guard lock(mutex);
    check_device();
    if (launch.dependent && test::faults.dependent_launches_are_dropped) return;
    require(launch.shared_bytes <= std::max(kUsualSharedBytes, allowed_shared_bytes[bound.kernel]),
            "too much shared memory");
    const auto* first = static_cast<const uint8_t*>(bound.job);
    enqueue(launch.stream, [launch, bound, job = std::vector(first, first + bound.job_bytes)] {
        emulation::run_grid(
            static_cast<int>(launch.blocks), launch.threads, launch.shared_bytes,
            [&] { bound.call(bound.kernel, job.data()); },
            [] {
                if (!emulation::block.waited_for_earlier_kernels)
                    emulation::fault("a block did not wait for the kernel before it");
                emulation::check_no_copies_are_left();
            });
    });
}

}  // namespace moeq::cuda::runtime

namespace moeq::test {

bool is_emulated() { return true; }

std::vector<std::string> gpu_kinds() { return {"sm_80", "sm_90", "sm_120"}; }

void select_gpu(const std::string& kind) {
    cuda::runtime::wait_for_device();
    emulation::architecture = std::stoi(kind.substr(3));
}

}  // namespace moeq::test
