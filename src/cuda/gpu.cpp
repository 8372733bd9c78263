#include "cuda/gpu.hpp"

namespace moeq::cuda {

Gpu::Gpu(int index, const Probe& probe)
    : index(index),
      properties(runtime::properties(index)),
      architecture(runtime::architecture_of(runtime::erase(combine_kernel()))),
      bad_id(runtime::allocate_pinned(sizeof(int32_t), "a flag")),
      probe(probe) {
    *bad_id_flag() = 0;
}

void Gpu::clear_for_probe(const gpu::Scratch& leased, size_t bytes, runtime::Stream stream) const {
    if (!probe.sink) return;
    const std::vector<uint8_t> zeros(bytes);
    runtime::copy(leased.data, zeros.data(), bytes, stream);
    runtime::wait_for(stream);
}

void Gpu::record(const char* name, const void* data, size_t bytes, runtime::Stream stream) const {
    if (!probe.sink) return;
    std::vector<std::byte> copy(bytes);
    runtime::copy(copy.data(), data, bytes, stream);
    runtime::wait_for(stream);
    probe.sink(name, copy);
}

runtime::Memory upload(std::span<const std::byte> bytes) {
    if (bytes.empty()) return {};
    runtime::Memory memory = runtime::allocate(bytes.size(), "a table");
    runtime::copy(memory.get(), bytes.data(), bytes.size(), nullptr);
    runtime::wait_for(runtime::Stream{});
    return memory;
}

void copy_matrix(const Matrix& to, const ConstMatrix& from, runtime::Stream stream) {
    const int64_t size = size_of(from.dtype);
    if (from.rows == 0 || from.cols == 0) return;
    runtime::copy_rows(to.data, to.stride * size, from.data, from.stride * size, from.cols * size, from.rows, stream);
}

void StageTimer::finish() const {
    if (laps_.empty()) return;
    runtime::wait_for(laps_.back().first);
    for (size_t i = 1; i < laps_.size(); ++i) {
        call_.times->*laps_[i].second += runtime::seconds_between(laps_[i - 1].first, laps_[i].first);
    }
}

}  // namespace moeq::cuda
