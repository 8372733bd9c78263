#include "cuda/scratch.hpp"

#include <algorithm>

namespace moeq::cuda {
namespace {

/// No one says when a stream is gone. So once they have this much together, only the most recent keep their memory.
constexpr int64_t kSharedBytes = int64_t{2} << 30;
constexpr int kRecentStreams = 8;

}  // namespace

StreamScratch::Buffer& StreamScratch::find(runtime::Stream stream) {
    const std::thread::id thread = runtime::is_per_thread(stream) ? std::this_thread::get_id() : std::thread::id();
    const std::lock_guard lock(mutex_);
    const auto found =
        std::ranges::find_if(buffers_, [&](const Buffer& b) { return b.stream == stream && b.thread == thread; });
    if (found == buffers_.end()) {
        Buffer& added = buffers_.emplace_front();
        added.stream = stream;
        added.thread = thread;
    } else {
        buffers_.splice(buffers_.begin(), buffers_, found);
    }
    return buffers_.front();
}

void StreamScratch::drop(Buffer& buffer) {
    if (buffer.captured) kept_for_graphs_.push_back(buffer.memory);
    if (!buffer.captured) bytes_ -= static_cast<int64_t>(buffer.size);
    buffer.memory = {};  // freeing waits for the GPU
    buffer.size = 0;
    buffer.captured = false;
}

gpu::Scratch StreamScratch::lease(size_t bytes, runtime::Stream stream) {
    Buffer& buffer = find(stream);
    std::unique_lock in_use(buffer.in_use);
    const bool capturing = runtime::is_capturing(stream);
    if (buffer.size < bytes) {
        const std::lock_guard lock(mutex_);
        // Freeing would wait, which a capture must not.
        buffer.captured |= capturing && buffer.size != 0;
        drop(buffer);
        int age = 0;
        for (Buffer& other : buffers_) {
            if (++age <= kRecentStreams || bytes_ <= kSharedBytes || capturing || &other == &buffer) continue;
            if (const std::unique_lock idle(other.in_use, std::try_to_lock); idle) drop(other);
        }
        // Room to spare, so that a growing batch does not leave a graph's buffer behind at every size.
        const size_t size = round_up(bytes + std::min<size_t>(bytes / 4, 64 << 20), 256);
        buffer.memory = allocate_(size, "scratch");
        buffer.size = size;
        bytes_ += static_cast<int64_t>(size);
    }
    buffer.captured |= capturing;
    return {buffer.memory.get(), std::move(in_use)};
}

}  // namespace moeq::cuda
