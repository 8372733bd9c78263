#include <fmt/format.h>

#include "commands.hpp"
#include "shapes.hpp"
#include "support/system.hpp"
#include "terminal.hpp"

namespace moeq::cli {

Report info() {
    const Context context;
    const std::string cpu = cpu_name();
    Json json = {{"version", version()}, {"cpu", cpu},         {"threads", context.threads()}, {"isa", context.isa()},
                 {"isas", isas()},       {"devices", {"cpu"}}, {"formats", Json::array()}};
    std::vector<std::vector<std::string>> table = {{"format", "block", "bits/weight"}};
    for (const Format format : formats()) {
        const double bits = 8.0 * format.block_bytes() / format.block_cols();
        json["formats"].push_back({{"name", format.name()},
                                   {"block_cols", format.block_cols()},
                                   {"block_bytes", format.block_bytes()},
                                   {"bits_per_weight", bits}});
        table.push_back({format.name(), std::to_string(format.block_cols()), fmt::format("{:.2f}", bits)});
    }
    for (const NamedShape& shape : kShapes) {
        json["shapes"][shape.name] = {{"hidden", shape.hidden},
                                      {"intermediate", shape.intermediate},
                                      {"experts", shape.experts},
                                      {"top_k", shape.top_k}};
    }
    return {json,
            fmt::format("moeq {}\ncpu      {}\nthreads  {}\npaths    {} (using {})\ndevices  cpu\n\n{}", version(), cpu,
                        context.threads(), fmt::join(isas(), ", "), context.isa(), format_table(table))};
}

}  // namespace moeq::cli
