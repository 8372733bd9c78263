#include <regex>

#include "commands.hpp"
#include "moe/context.hpp"
#include "support/errors.hpp"

namespace moeq::cli {

Options OperatorFlags::options(const decltype(Probe::sink)& sink) const {
    const ContextOptions wanted{.threads = threads,
                                .device = device,
                                .partitions = partitions,
                                .isa = isa,
                                .vram_budget = vram_budget,
                                .stream_tokens = stream_tokens,
                                .ram_budget = ram_budget};
    const bool probed = sink || !tile.empty();
    const Context context = vram_budget || ram_budget || probed ? Context(wanted) : Context::shared(wanted);
    if (probed) {
        std::smatch sides;
        require(tile.empty() || std::regex_match(tile, sides, std::regex("([1-9][0-9]{0,3})(?:x([1-9][0-9]{0,3}))?")),
                "a tile is TOKENS or TOKENSxROWS, such as 32x64, not ", quote(tile));
        const auto side = [&](size_t index) { return tile.empty() ? 0 : std::stoi("0" + sides.str(index)); };
        context.state().cpu.probe = {side(1), side(2), sink};
    }
    return {context, parse_precision(precision), parse_kernel(kernel), batch_invariant, !no_repack};
}

}  // namespace moeq::cli
