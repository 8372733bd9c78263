// src/metal/runtime.hpp for the host. It keeps to Metal's limits, and a buffer's GPU address is not its host address,
// so a job that has a host pointer, or one into a buffer that it does not name, is caught.

#include "metal/runtime.hpp"

#include <sanitizer/asan_interface.h>
#include <unistd.h>

#include <mutex>

#include "emulation/threads.hpp"
#include "metal/emulation/kernels.hpp"
#include "metal/jobs.hpp"
#include "support/arithmetic.hpp"
#include "support/names.hpp"
#include "support/stopwatch.hpp"

namespace moeq::metal::runtime {
namespace {

using emulation::fault;

/// No address on the host has these bits, so one that keeps them faults.
constexpr uint64_t kOnGpu = uint64_t{0x5A5A} << 48;

struct Pipeline {
    const emulation::MetalKernel& kernel;
    std::vector<int32_t> constants;
};

const Pages& pages_of(const Buffer& buffer) { return *static_cast<const Pages*>(buffer.handle.get()); }

std::vector<uint64_t> translate_job(const Dispatch& dispatch, const Buffer& written) {
    std::vector<uint64_t> words(ceil_div(dispatch.job.size(), 8));
    std::ranges::copy(dispatch.job, reinterpret_cast<std::byte*>(words.data()));
    std::vector<Buffer> named = dispatch.reads;
    named.push_back(written);
    for (uint64_t& word : words) {
        const auto is_inside = [&](uint64_t address) {
            return std::ranges::any_of(named, [&](auto& one) { return address - one.address <= pages_of(one).size(); });
        };
        if (is_inside(word ^ kOnGpu)) fault("a job has a host address");
        if (is_inside(word)) word ^= kOnGpu;
    }
    return words;
}

void run_one(const Dispatch& dispatch, const Buffer& written) {
    const auto& pipeline = *static_cast<const Pipeline*>(dispatch.pipeline.get());
    if (dispatch.job.size() != pipeline.kernel.job_bytes || dispatch.job.size() >= 4096) fault("the wrong job");
    if (dispatch.shared_bytes % 16 != 0 || dispatch.shared_bytes > 32 << 10) fault("the wrong threadgroup memory");
    msl::Grid grid{static_cast<uint32_t>(dispatch.width), static_cast<uint32_t>(dispatch.height), 1};
    if (dispatch.grid_offset) {
        if (*dispatch.grid_offset % 4 != 0) fault("an indirect grid is not aligned");
        grid = load<msl::Grid>(pages_of(written).data() + *dispatch.grid_offset);
    } else if (grid.width == 0 || grid.height == 0) {
        fault("an empty grid");
    }
    std::vector<uint64_t> job = translate_job(dispatch, written);
    emulation::set_function_constants(pipeline.constants);
    const auto call = [&] {
        const auto index = static_cast<uint32_t>(emulation::block.index);
        pipeline.kernel.call(job.data(), index % grid.width, index / grid.width);
    };
    emulation::run_grid(static_cast<int>(grid.width * grid.height * grid.depth), dispatch.threads,
                        dispatch.shared_bytes, call, [] {});
}

}  // namespace

std::string why_no_device() { return ""; }

Device open(const char* /*source*/) { return {{}, "an emulation of Metal"}; }

Buffer wrap(const Device& /*device*/, const Pages& pages) {
    const auto address = reinterpret_cast<uint64_t>(pages.data());
    if (pages.size() == 0 || address % getpagesize() != 0) fault("a buffer is not made of pages");
    // The rest of the last page is out of bounds too.
    uint8_t* end = pages.data() + pages.size();
    const size_t rest = round_up(pages.size(), getpagesize()) - pages.size();
    __asan_poison_memory_region(end, rest);
    return {std::shared_ptr<Pages>(new Pages(pages),
                                   [=](const Pages* kept) {
                                       __asan_unpoison_memory_region(end, rest);
                                       delete kept;
                                   }),
            address ^ kOnGpu};
}

Handle make_pipeline(const Device& /*device*/, const char* kernel, std::span<const int32_t> constants) {
    return std::make_shared<Pipeline>(
        Pipeline{find_named(emulation::metal_kernels(), kernel, "kernel"), {constants.begin(), constants.end()}});
}

double run(const Device& /*device*/, std::span<const Dispatch> dispatches, const Buffer& written) {
    static std::mutex one_at_a_time;
    const std::lock_guard lock(one_at_a_time);
    const Clock::time_point start = Clock::now();
    for (const Dispatch& dispatch : dispatches) run_one(dispatch, written);
    return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace moeq::metal::runtime
