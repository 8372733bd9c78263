#include "streaming.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <regex>

#include "claims.hpp"
#include "host_flags.hpp"
#include "messages.hpp"
#include "moeq/error.hpp"
#include "placement.hpp"
#include "settings.hpp"
#include "source_pages.hpp"
#include "tensors.hpp"

namespace moeq::plugin {
namespace {

struct Streaming {
    std::mutex mutex;
    std::weak_ptr<const ExpertCache> cache;
    std::filesystem::path last_file;
    std::atomic<bool> is_unannounced = false;
};

/// Never destroyed, since a thread may be computing while the process ends.
Streaming& streaming = *new Streaming;

/// Of the model that an open file is, or is a part of.
size_t bytes_of_all_shards(int descriptor) {
    namespace fs = std::filesystem;
    const fs::path path = fs::read_symlink(fmt::format("/proc/self/fd/{}", descriptor));
    std::smatch parts;
    if (!std::regex_match(path.native(), parts, std::regex(R"((.*)-\d{5}-of-(\d{5})\.gguf)"))) return file_size(path);
    size_t bytes = 0;
    for (int shard = 1; shard <= std::stoi(parts[2]); ++shard)
        bytes += fs::file_size(fmt::format("{}-{:05}-of-{}.gguf", parts.str(1), shard, parts.str(2)));
    return bytes;
}

}  // namespace

bool should_stream(size_t bytes) {
    if (Settings::get().ram_budget) return true;
    const std::optional<int64_t> spare = spare_memory();
    return spare && is_too_large_to_pack(static_cast<int64_t>(bytes), *spare) && !Settings::get().repack;
}

std::shared_ptr<const ExpertCache> shared_cache() {
    const std::scoped_lock lock(streaming.mutex);
    auto cache = streaming.cache.lock();
    if (!cache) streaming.cache = cache = std::make_shared<const ExpertCache>(Settings::get().ram_budget);
    return cache;
}

bool is_routed(const Tensor& weights) {
    return weights.ne[2] > 1 && std::string_view(weights.name).find("exps") != std::string_view::npos;
}

std::vector<PackedWeights> stream(const ExpertCache& cache, const Tensor& weights, const void* source) {
    const std::optional<FileMapping> file =
        find_mapping({static_cast<const std::byte*>(source), ggml::nbytes(&weights)});
    if (!file) {
        throw Error(Status::unsupported,
                    "experts are streamed from the file that llama.cpp maps, and it maps none. "
                    "Leave out --no-mmap, --direct-io and --load-mode");
    }
    constexpr std::string_view kBlock = "blk.";
    const int64_t layer =
        std::string_view(weights.name).starts_with(kBlock) ? std::strtol(weights.name + kBlock.size(), nullptr, 10) : 0;
    auto parts = cache.stream(static_cast<int>(layer), weights_in(weights, source), {&*file, 1}, packing_context());
    release_pages(file->bytes);
    const std::scoped_lock lock(streaming.mutex);
    streaming.last_file = file->path;
    streaming.is_unannounced = true;
    return parts;
}

void announce_streaming(const Tensor& product, int64_t slots) {
    if (!streaming.is_unannounced || !streaming.is_unannounced.exchange(false)) return;
    const std::scoped_lock lock(streaming.mutex);
    const auto cache = streaming.cache.lock();
    if (!cache) return;
    const CacheStats stats = cache->stats();
    std::string line = fmt::format("streaming {} MiB of experts, with a budget of {} MiB (MOEQ_RAM_BUDGET)",
                                   stats.streamed_bytes >> 20, stats.budget >> 20);
    const auto bytes = static_cast<double>(stats.streamed_bytes);
    const double used =
        static_cast<double>(slots != 0 ? slots : product.ne[1]) / static_cast<double>(product.src[0]->ne[2]);
    const double held = static_cast<double>(stats.budget) / bytes, missed = expected_miss_rate(held, used);
    if (missed > 0 && exists(streaming.last_file)) {
        const double rate = measure_disk_rate(streaming.last_file);
        line +=
            fmt::format(". At {:.1f} GB/s the disk allows about {:.1f} tokens/s, or {:.1f} if the model routes evenly",
                        1e-9 * rate, rate / (bytes * used * missed), rate / (bytes * used * (1 - held)));
    }
    say(line);
}

void report_streaming() {
    const std::scoped_lock lock(streaming.mutex);
    const auto cache = streaming.cache.lock();
    if (const CacheStats stats = cache ? cache->stats() : CacheStats(); stats.misses != 0)
        say(fmt::format("found {:.1f}% of the experts in the cache, and read {} MiB", 100 * stats.hit_rate(),
                        stats.bytes_read >> 20));
}

}  // namespace moeq::plugin

/// For preload.c. llama.cpp reads each file of a model whole as it maps it, which is in vain if the experts stay there.
extern "C" [[gnu::visibility("default")]] bool moeq_ggml_wants_file_read(int descriptor) {
    using namespace moeq::plugin;
    try {
        const bool is_large = should_stream(bytes_of_all_shards(descriptor));
        if (is_large && !has_claimed_experts() && Settings::get().repack.value_or(HostFlags::get().repack)) {
            static std::once_flag once;
            std::call_once(once, say,
                           "this model is larger than the available memory. If its experts are left to page "
                           "faults, as beside a GPU, set MOEQ_RAM_BUDGET to stream them");
        }
        return !is_large;
    } catch (const std::exception&) {
        return true;
    }
}
