#pragma once

// The calls that moeq makes of the CUDA runtime. Each throws if it fails. hardware/runtime.cpp has the real ones, and
// tests/emulation those that run on the host.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace moeq::cuda::runtime {

using Stream = void*;
using Event = std::shared_ptr<void>;
using Memory = std::shared_ptr<uint8_t>;
using AnyKernel = void (*)();

struct Properties {
    std::string name;
    int processors;
    int shared_bytes_per_processor;
    int shared_bytes_per_block;
};

/// If it is 0, `why` gets the reason.
int device_count(std::string& why);
Properties properties(int device);
/// What the code that would run was compiled for: 80 for sm_80.
int architecture_of(AnyKernel kernel);
void allow_shared_bytes(AnyKernel kernel, int bytes);

/// Makes a device the thread's current one, which all that follows is about, and puts the last one back.
class UseDevice {
  public:
    explicit UseDevice(int device);
    UseDevice(const UseDevice&) = delete;
    ~UseDevice();

  private:
    int previous_ = 0;
    int device_;
};

/// `purpose` goes into the error if there is no such memory.
Memory allocate(size_t bytes, const char* purpose);
/// In the host's memory, where kernels can also reach it.
Memory allocate_pinned(size_t bytes, const char* purpose);
/// Lets every GPU copy from this memory of the host's by itself. Null if the system refuses.
std::shared_ptr<void> pin(const void* pages, size_t bytes);
/// Allocated and freed in a stream's order.
Memory allocate_on(Stream stream, size_t bytes);
/// -1 for the host.
int device_of(const void* pointer);

void copy(void* to, const void* from, size_t bytes, Stream stream);
void copy_rows(void* to, size_t to_stride, const void* from, size_t from_stride, size_t bytes, size_t rows,
               Stream stream);

std::shared_ptr<void> make_stream();
/// Whether each thread that names it gets a stream of its own.
bool is_per_thread(Stream stream);
bool is_capturing(Stream stream);
/// Makes a graph of what `work` puts on the stream, and returns what launches it there.
std::function<void()> capture(Stream stream, const std::function<void()>& work);
/// In the stream's order, on a thread of the driver. The function must not call CUDA.
void call_on_host(void (*function)(void*), void* argument, Stream stream);
Event make_event(bool timed = false);
void record(const Event& event, Stream stream);
/// The stream's later work waits, and the host does not.
void order_after(const Event& event, Stream stream);
void wait_for(const Event& event);
void wait_for(Stream stream);
void wait_for_device();
double seconds_between(const Event& earlier, const Event& later);

struct Launch {
    int64_t blocks;
    int threads;
    int shared_bytes;
    Stream stream;
    /// May start before the last kernel ends.
    bool dependent;
};

/// A kernel with its argument. `call` is for the emulation.
struct Bound {
    AnyKernel kernel;
    const void* job;
    size_t job_bytes;
    void (*call)(AnyKernel kernel, const void* job);
};

void launch(const Launch& launch, const Bound& bound);

template <class Job>
AnyKernel erase(void (*kernel)(Job)) {
    return reinterpret_cast<AnyKernel>(kernel);
}

template <class Job>
void launch(const Launch& how, void (*kernel)(Job), const Job& job) {
    launch(how, {erase(kernel), &job, sizeof job, [](AnyKernel any, const void* argument) {
                     reinterpret_cast<void (*)(Job)>(any)(*static_cast<const Job*>(argument));
                 }});
}

}  // namespace moeq::cuda::runtime
