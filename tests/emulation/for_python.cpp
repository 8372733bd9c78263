// What tests/cuda/emulated_torch.py calls.

#include <map>
#include <vector>

#include "emulation/streams.hpp"

namespace {

namespace runtime = moeq::cuda::runtime;

auto& tensors() {
    static std::map<const void*, runtime::Memory> all;
    return all;
}

auto& graphs() {
    static std::vector<std::function<void(runtime::Stream)>> all;
    return all;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* moeq_emulation_allocate(void* stream, size_t bytes) {
    const runtime::Memory memory = runtime::allocate_on(stream, bytes);
    return (tensors()[memory.get()] = memory).get();
}
void moeq_emulation_free(const void* memory) { tensors().erase(memory); }
bool moeq_emulation_holds(const void* memory) { return runtime::device_of(memory) >= 0; }

bool moeq_emulation_is_idle(void* stream) { return runtime::is_idle(stream); }
void moeq_emulation_wait(void* stream) {
    if (!runtime::is_capturing(stream)) runtime::wait_for(stream);
}
void moeq_emulation_wait_for_device() { runtime::wait_for_device(); }

void moeq_emulation_begin_capture(void* stream) { runtime::begin_capture(stream); }
size_t moeq_emulation_end_capture(void* stream) {
    graphs().push_back(runtime::end_capture(stream));
    return graphs().size() - 1;
}
void moeq_emulation_replay(size_t graph, void* stream) { graphs()[graph](stream); }
}
#pragma GCC visibility pop
