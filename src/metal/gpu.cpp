#include "metal/gpu.hpp"

#include <bit>

#include "support/arithmetic.hpp"
#include "support/errors.hpp"

namespace moeq::metal {

Gpu::Gpu(const Probe& probe) : probe_(probe) {
    const std::string why = runtime::why_no_device();
    if (!why.empty()) fail(Status::unsupported, "device 'metal' cannot be used: ", why);
    device_ = runtime::open(kSource);
}

std::unique_lock<std::mutex> Gpu::take_turn() const {
    if (process_ != getpid()) fail(Status::unsupported, "Metal cannot be used after fork()");
    return std::unique_lock(mutex_);
}

int64_t Gpu::scratch_bytes() const {
    const auto turn = take_turn();
    return static_cast<int64_t>(scratch_.pages.size());
}

runtime::Handle Gpu::pipeline(const char* kernel, const Variant& variant) {
    const auto constants = std::bit_cast<std::array<int32_t, 4>>(variant);
    runtime::Handle& made = pipelines_[{kernel, constants}];
    if (!made) made = runtime::make_pipeline(device_, kernel, constants);
    return made;
}

const Memory& Gpu::scratch(size_t bytes) {
    if (scratch_.pages.size() < bytes) {
        scratch_ = {};
        scratch_ = share(Pages(round_up(bytes, 1 << 16), "scratch"));
    }
    return scratch_;
}

}  // namespace moeq::metal
