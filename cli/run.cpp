#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "commands.hpp"
#include "moe/arguments.hpp"
#include "npy.hpp"
#include "support/errors.hpp"
#include "support/stopwatch.hpp"
#include "terminal.hpp"
#include "whole_file.hpp"

namespace moeq::cli {
namespace {

bool is_finite(const ConstMatrix& tokens, int64_t token) {
    int64_t col = 0;
    while (col < tokens.cols && std::isfinite(float_at(tokens, token, col))) ++col;
    return col == tokens.cols;
}

}  // namespace

Report run(const RunArguments& arguments) {
    const Options options = arguments.flags.options();
    const Checkpoint model(arguments.file);
    const LayerWeights weights = model.weights(arguments.layer);
    const int64_t hidden = weights.hidden_size();
    std::vector<std::filesystem::path> own_files = model.files();
    if (std::error_code unreadable; own_files[0].extension() == ".safetensors") {
        for (const auto& entry :
             std::filesystem::directory_iterator(absolute(own_files[0]).parent_path(), unreadable)) {
            const std::string name = entry.path().filename();
            if (name.ends_with("config.json") || name.ends_with(".index.json")) own_files.push_back(entry.path());
        }
    }
    for (const auto& file : own_files) {
        std::error_code missing;
        require(!std::filesystem::equivalent(file, arguments.output, missing), "--output is the model's own file");
    }

    check_writable(arguments.output);
    const bool piped = is_standard_output(arguments.output);
    Array tokens = read_npy(arguments.input);
    const Matrix rows = tokens.matrix();
    require(rows.cols == hidden, printable(arguments.input), " has ", rows.cols, " values in its last dimension, and ",
            "the model's hidden size is ", hidden);

    std::vector<int> ids = arguments.token_ids;
    if (ids.empty() && weights.token_experts.rows == 0) ids.resize(rows.rows);
    require(std::ssize(ids) == rows.rows, "--token-ids has ", ids.size(), " numbers, and must have one for each of ",
            rows.rows, " tokens");

    std::vector<bool> was_finite(rows.rows);
    for (int64_t token = 0; token < rows.rows; ++token) was_finite[token] = is_finite(rows, token);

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
    for (int64_t token = 0; token < rows.rows; ++token) {
        require(!was_finite[token] || is_finite(rows, token), "token ", token, " is finite, and its result ",
                rows.dtype == DType::f16 ? "overflows float16: save the input as float32"
                                         : "overflows float32, or the layer's weights hold NaN");
    }
    write_npy(arguments.output, tokens);

    return {{{"layer", arguments.layer},
             {"tokens", rows.rows},
             {"output", arguments.output},
             {"shape", tokens.shape},
             {"ms", spent.count()}},
            fmt::format("wrote {} [{}]: layer {} took {:.2f} ms\n", printable(arguments.output),
                        fmt::join(tokens.shape, ", "), arguments.layer, spent.count()),
            true,
            piped};
}

}  // namespace moeq::cli
