#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "cuda/runtime.hpp"
#include "gpu/device.hpp"
#include "support/scratch.hpp"

namespace moeq::cuda {

/// A buffer for each stream, which only grows. A stream runs its calls in order, so they can all use one buffer with
/// no event and no wait.
class StreamScratch {
  public:
    using Allocate = runtime::Memory (*)(size_t bytes, const char* purpose);

    explicit StreamScratch(Allocate allocate = runtime::allocate) : allocate_(allocate) {}

    gpu::Scratch lease(size_t bytes, runtime::Stream stream);

    /// Calls `layout(Carver&)` twice: to learn the size, then with the memory.
    template <class Layout>
    gpu::Scratch carve(runtime::Stream stream, Layout layout) {
        Carver sizing;
        layout(sizing);
        gpu::Scratch scratch = lease(sizing.used(), stream);
        Carver carver(scratch.data);
        layout(carver);
        return scratch;
    }

    int64_t bytes() const { return bytes_; }

  private:
    struct Buffer {
        runtime::Stream stream;
        std::thread::id thread;
        std::mutex in_use = {};
        runtime::Memory memory = {};
        size_t size = 0;
        /// A graph has its address, and may be run at any time.
        bool captured = false;
    };

    Buffer& find(runtime::Stream stream);
    void drop(Buffer& buffer);

    Allocate allocate_;
    std::mutex mutex_;
    std::list<Buffer> buffers_;  // the last used first
    std::vector<runtime::Memory> kept_for_graphs_;
    std::atomic<int64_t> bytes_ = 0;
};

/// An array that starts a cache line of the GPU, if all are taken this way.
template <class T>
T* take_lines(Carver& carver, int64_t count) {
    return reinterpret_cast<T*>(carver.take<uint8_t>(round_up(count * static_cast<int64_t>(sizeof(T)), 256)));
}

}  // namespace moeq::cuda
