#include <fmt/format.h>
#include <fmt/ranges.h>

#include "commands.hpp"
#include "npy.hpp"
#include "support/errors.hpp"
#include "support/stopwatch.hpp"
#include "terminal.hpp"

namespace moeq::cli {

Report run(const RunArguments& arguments) {
    const Options options = arguments.flags.options();
    const Checkpoint model(arguments.file);
    const LayerWeights weights = model.weights(arguments.layer);
    const int64_t hidden = weights.up.shape.cols;
    for (const auto& file : model.files()) {
        std::error_code missing;
        require(!std::filesystem::equivalent(file, arguments.output, missing), "--output is the model's own file");
    }

    require(arguments.output != "/dev/stdout", "--output is standard output, where the summary goes");
    Array tokens = read_npy(arguments.input);
    const Matrix rows = tokens.matrix();
    require(rows.cols == hidden, printable(arguments.input), " has ", rows.cols, " values in its last dimension, and ",
            "the model's hidden size is ", hidden);

    std::vector<int> ids = arguments.token_ids;
    if (ids.empty() && weights.token_experts.rows == 0) ids.resize(rows.rows);
    require(std::ssize(ids) == rows.rows, "--token-ids has ", ids.size(), " numbers, and must have one for each of ",
            rows.rows, " tokens");

    const Progress progress;
    progress.show("packing the layer");
    const Layer layer = model.layer(arguments.layer, options);
    constexpr int64_t kTokensPerUpdate = 2048;
    const Clock::time_point start = Clock::now();
    for (int64_t first = 0; first < rows.rows; first += kTokensPerUpdate) {
        progress.show("running", first, rows.rows);
        const Matrix part = rows.slice(first, std::min(kTokensPerUpdate, rows.rows - first));
        layer(part, {&ids[first], part.rows, 1}, part);
    }
    const std::chrono::duration<double, std::milli> spent = Clock::now() - start;
    write_npy(arguments.output, tokens);

    return {{{"layer", arguments.layer},
             {"tokens", rows.rows},
             {"output", arguments.output},
             {"shape", tokens.shape},
             {"ms", spent.count()}},
            fmt::format("wrote {} [{}]: layer {} took {:.2f} ms\n", printable(arguments.output),
                        fmt::join(tokens.shape, ", "), arguments.layer, spent.count())};
}

}  // namespace moeq::cli
