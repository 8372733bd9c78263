#include "cpu/tuning.hpp"

#include <algorithm>

namespace moeq::cpu {
namespace {

constexpr Tuning kTunings[] = {
    // AMD's cores decode cheap codes on pipes that the multiplies leave free.
    {.core = Core::other},
    // Zen 4 reads up to half as fast again if nothing is fetched into its first-level cache. Zen 3's hardware
    // prefetcher only helps streams of several pages, and then it reads a fifth faster.
    {.core = Core::zen_3_or_4, .prefetch = {.two_streams = true, .second_level_only = true, .window_bytes = 80 << 10}},
    // Long streams read up to a seventh faster here too, and most so for the wider formats.
    {.core = Core::zen_5, .prefetch = {.two_streams = true, .window_bytes = 160 << 10}},
    // Two streams read a tenth faster. Two pipes do all the vector work, so decoding again soon costs more than it
    // saves.
    {.core = Core::intel, .prefetch = {.two_streams = true, .lead_bytes = 4000}, .cheap_stream_tokens = 12},
    // The same, with 2 MiB of cache. These gather quickly, and multiply bf16 in vectors at half their rate for f32.
    // The tokens for AMX come from counting cycles, and are not measured.
    {.core = Core::sapphire_rapids,
     .prefetch = {.two_streams = true, .lead_bytes = 4000},
     .cheap_stream_tokens = 12,
     .cache_bytes = 1 << 20,
     .gathers = true},
    // Not measured. `smmla` takes over from one token more than the vector kernel streams.
    {.core = Core::arm, .matrix_tokens = {3}},
};

}  // namespace

const Tuning& tuning_for(Core core) { return *std::ranges::find(kTunings, core, &Tuning::core); }

const Tuning& tuning() {
    static const Tuning& own = tuning_for(detect_features().core);
    return own;
}

}  // namespace moeq::cpu
