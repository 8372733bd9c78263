#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "moeq/moeq.hpp"
#include "support/probe.hpp"

namespace moeq::cli {

using Json = nlohmann::ordered_json;

/// For `verify` and `bench`.
inline constexpr int kMostTokens = 1 << 16;

/// The flags that choose how operators run.
struct OperatorFlags {
    int threads = 0;
    int partitions = 0;
    std::string device = "cpu";
    std::string isa;
    std::string precision = "auto";
    std::string kernel = "auto";
    bool batch_invariant = false;
    bool no_repack = false;
    std::optional<int64_t> vram_budget;
    int64_t stream_tokens = 0;
    std::optional<int64_t> ram_budget;
    std::string tile;  ///< "32" or "32x64": tokens, and weight rows.

    /// With a sink, the context is the caller's own.
    Options options(const decltype(Probe::sink)& sink = {}) const;
};

inline bool on_gpu(const Context& context) { return context.device() != std::string_view("cpu"); }

/// What a command found, for programs and for people.
struct Report {
    Json json;
    std::string text;
    bool passed = true;
    bool to_standard_error = false;  ///< Standard output has the command's data.
};

/// The tokens that `inspect` and `compare` take to be in the context already.
inline constexpr int kUsualContext = 2048;

struct InspectArguments {
    std::string file;
    int context = kUsualContext;
    int threads = 0;
    std::optional<int64_t> ram_budget;
};

struct CompareArguments {
    std::string file;
    int context = kUsualContext;
    int threads = 0;
    std::string llama_bench;
    std::vector<std::string> flags;  ///< For llama-bench.
};

struct RunArguments {
    std::string file;
    int layer = 0;
    std::string input;
    std::string output;
    std::vector<int> token_ids;
    OperatorFlags flags;
};

struct VerifyArguments {
    std::optional<std::string> file;
    std::vector<int> layers;
    std::vector<std::string> formats;
    int tokens = 32;
    std::string dump;
    std::string compare;
    OperatorFlags flags;
};

struct BenchArguments {
    std::optional<std::string> file;
    std::vector<int> layers;
    std::string shape = "qwen3-30b";
    std::string format;
    std::string down_format;
    std::vector<int> tokens = {1, 8, 64, 512};
    double skew = 0;
    double seconds = 0.7;
    bool paced = false;
    std::string against;
    std::string against_tile;
    int rounds = 9;
    /// For a contest: this program, and the words that make another time the same workload.
    std::string program;
    std::vector<std::string> words;
    OperatorFlags flags;
};

struct ExecArguments {
    std::string plugin;
    bool require = false;
    std::optional<int64_t> ram_budget = {};
    char** command = nullptr;  ///< Ends with null.
};

Report info();
Report inspect(const InspectArguments& arguments);
Report compare(const CompareArguments& arguments);
Report run(const RunArguments& arguments);
Report verify(const VerifyArguments& arguments);
Report bench(const BenchArguments& arguments);
/// `bench` with another build or tile to race.
Report contest(const BenchArguments& arguments);
/// Becomes the program, or ends as it does, or throws.
[[noreturn]] void exec(const ExecArguments& arguments);

/// The path of this command.
std::string own_program();

}  // namespace moeq::cli
