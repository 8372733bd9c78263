#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <functional>
#include <set>

#include "commands.hpp"
#include "shapes.hpp"
#include "support/names.hpp"

namespace moeq::cli {
namespace {

constexpr int kCheckFailed = 1;
constexpr int kError = 2;

/// CLI11 would read "010" as octal, and nothing as 0.
const CLI::Validator kDecimal(
    [](std::string& text) -> std::string {
        if (text.empty() || text.find_first_not_of("0123456789") != std::string::npos) {
            return concat(quote(text), " is not a whole number");
        }
        text.erase(0, std::min(text.find_first_not_of('0'), text.size() - 1));
        return {};
    },
    "");

/// Or an unset variable of the shell would turn a comparison off.
const CLI::Validator kNotEmpty([](const std::string& text) { return text.empty() ? "is empty" : ""; }, "");

template <class Value>
CLI::Option* add_number(CLI::App& command, const char* name, Value& value, const char* help) {
    return command.add_option(name, value, help)->transform(kDecimal);
}

/// Separated by commas, so that a file may follow.
CLI::Option* as_list(CLI::Option* option) { return option->delimiter(',')->allow_extra_args(false); }

/// With or without llama.cpp's flag before it.
constexpr const char* kFile = "file,-m,--model";

void add_threads(CLI::App& command, int& threads) {
    add_number(command, "-t,--threads", threads, "Threads (default: the physical cores allowed)");
}

void add_context(CLI::App& command, int& context) {
    add_number(command, "-c,--context", context, "Tokens already in the context")
        ->check(CLI::Range(0, 1 << 24))
        ->capture_default_str();
}

CLI::Option* add_ram_budget(CLI::App& command, std::optional<int64_t>& budget) {
    const auto read = [&budget](const std::string& text) { budget = parse_bytes(text); };
    return command
        .add_option_function<std::string>("--ram-budget", read,
                                          "Memory for experts, such as 24G; the others are read from the file")
        ->type_name("SIZE");
}

void add_inspect(CLI::App& command, InspectArguments& arguments) {
    command.add_option(kFile, arguments.file, "A GGUF file, any shard of one, or a Hugging Face folder")->required();
    add_ram_budget(command, arguments.ram_budget);
    add_context(command, arguments.context);
    add_threads(command, arguments.threads);
}

void add_compare(CLI::App& command, CompareArguments& arguments) {
    command.add_option(kFile, arguments.file, "A GGUF file, or the first shard of one")->required();
    add_context(command, arguments.context);
    add_threads(command, arguments.threads);
    command.add_option("--llama-bench", arguments.llama_bench, "The program (default: the one on the PATH)")
        ->check(kNotEmpty);
    command.footer("Flags after -- go to llama-bench: moeq compare -m model.gguf -- -ctk q8_0 -ctv q8_0");
}

void add_operator_flags(CLI::App& command, OperatorFlags& flags) {
    add_threads(command, flags.threads);
    add_number(command, "--partitions", flags.partitions, "Slices of each matrix (default: one for each NUMA node)");
    command.add_option("--device", flags.device, "cpu, cuda, cuda:N or metal")->capture_default_str();
    command
        .add_option("--vram-budget", flags.vram_budget,
                    "GPU memory for experts, such as 8GiB; the others run on the CPU")
        ->transform(CLI::AsSizeValue(true));
    add_ram_budget(command, flags.ram_budget);
    add_number(command, "--stream-tokens", flags.stream_tokens,
               "With --vram-budget: copy an expert to the GPU from this many tokens on (default: measured)");
    command.add_option("--isa", flags.isa, "CPU path, as `moeq info` lists them");
    command.add_option("--precision", flags.precision, "auto, int8, f32, bf16, f16, fp8, mxfp4 or nvfp4")
        ->capture_default_str();
    command.add_option("--kernel", flags.kernel, "auto, matvec or gemm")->capture_default_str();
    command.add_option("--tile", flags.tile, "For tuning: the TOKENS or TOKENSxROWS that a GEMM takes together");
    command.add_flag("--batch-invariant", flags.batch_invariant, "Give a token the same bits in any batch");
    command.add_flag("--no-repack", flags.no_repack, "Compute from the source bytes, with no packed copy");
}

void add_run(CLI::App& command, RunArguments& arguments) {
    command.add_option(kFile, arguments.file, "A GGUF file, any shard of one, or a Hugging Face folder")->required();
    add_number(command, "--layer", arguments.layer, "The layer's number")->required();
    command.add_option("--input", arguments.input, "A .npy array of floats, [..., hidden]")->required();
    command.add_option("--output", arguments.output, "The .npy file to write, or - for standard output")->required();
    as_list(add_number(command, "--token-ids", arguments.token_ids, "One for each token, if the layer routes by them"));
    add_operator_flags(command, arguments.flags);
}

void add_verify(CLI::App& command, VerifyArguments& arguments) {
    auto* file = command.add_option(kFile, arguments.file, "A model (default: a built-in layer in every format)");
    as_list(add_number(command, "--layer", arguments.layers, "Only these layers"))->needs(file);
    as_list(command.add_option("--format", arguments.formats, "Only these formats"))->excludes(file);
    add_number(command, "--tokens", arguments.tokens, "Tokens")
        ->check(CLI::Range(1, kMostTokens))
        ->capture_default_str();
    add_operator_flags(command, arguments.flags);
    command.get_option("--ram-budget")->needs(file);
    // A budget divides the work between CPU and GPU by timing, so its stages differ from run to run.
    command.add_option("--dump", arguments.dump, "Write plans, intermediates and outputs to this folder")
        ->check(kNotEmpty)
        ->excludes("--vram-budget");
    command.add_option("--compare", arguments.compare, "Compare them bit for bit with another build's dump")
        ->check(kNotEmpty)
        ->excludes("--vram-budget");
}

void add_bench(CLI::App& command, BenchArguments& arguments) {
    auto* file = command.add_option(kFile, arguments.file, "A model (default: a named shape)");
    as_list(add_number(command, "--layer", arguments.layers, "Only these layers"))->needs(file);
    command.add_option("--shape", arguments.shape, list_names(kShapes) + ", or HIDDENxINTERMEDIATExEXPERTSxTOP_K")
        ->capture_default_str()
        ->excludes(file);
    command.add_option("--format", arguments.format, "Weight format (default: the shape's)")->excludes(file);
    command.add_option("--down-format", arguments.down_format, "Another format for down")->excludes(file);
    command.add_option("--skew", arguments.skew, "Zipf exponent of the routing (default: uniform)")
        ->check(CLI::Range(0.0, 3.0))
        ->excludes(file);
    as_list(add_number(command, "--tokens", arguments.tokens, "Token counts"))
        ->check(CLI::Range(1, kMostTokens))
        ->capture_default_str();
    command.add_option("--seconds", arguments.seconds, "Time spent on each token count")
        ->check(CLI::Range(0.0, 3600.0))
        ->capture_default_str();
    command.add_flag("--paced", arguments.paced,
                     "Take turns with another program: read a token count from each line of input (0 for the "
                     "ceilings) and answer with a line of JSON");
    command.add_option("--against", arguments.against, "Take turns with this other build of moeq")
        ->check(kNotEmpty)
        ->excludes("--paced");
    command.add_option("--against-tile", arguments.against_tile, "Take turns with another --tile")
        ->check(kNotEmpty)
        ->excludes("--paced");
    add_number(command, "--rounds", arguments.rounds, "Turns that each gets at each token count")
        ->check(CLI::Range(1, 1000))
        ->capture_default_str();
    add_operator_flags(command, arguments.flags);
    command.get_option("--ram-budget")->needs(file);
}

/// What was given to `bench`, but for the options that a contest sets itself.
std::vector<std::string> workload_words(const CLI::App& command) {
    const std::set<std::string> own = {"--against", "--against-tile", "--json", "--rounds", "--seconds", "--tile"};
    std::vector<std::string> words, file;
    for (const CLI::Option* option : command.get_options()) {
        if (own.contains(option->get_name())) continue;
        for (const std::string& value : option->results()) {
            option->get_positional() ? void(file = {"--", value}) : words.push_back(option->get_name() + "=" + value);
        }
    }
    words.insert(words.end(), file.begin(), file.end());
    return words;
}

/// The words that are moeq's own. After `exec` and its options, and after the `--` of `compare`, the rest is another
/// program's, and no parser may touch it.
int count_own_words(int argc, char** argv) {
    if (argc > 1 && argv[1] == std::string_view("compare"))
        return static_cast<int>(std::find(argv, argv + argc, std::string_view("--")) - argv);
    if (argc < 2 || argv[1] != std::string_view("exec")) return argc;
    int count = 2;
    while (count < argc && argv[count][0] == '-') {
        const std::string_view word = argv[count++];
        if (word == "--") break;
        if ((word == "--plugin" || word == "--ram-budget") && count < argc) ++count;
    }
    return count;
}

/// CLI11 would only say that the word was not expected.
void check_command(CLI::App& app, std::string_view word) {
    if (word.starts_with('-')) return;
    require(word.find("llama") == word.npos, "unknown command ", quote(word), ". Did you mean `moeq exec -- ",
            printable(word), " ...`?");
    std::vector<Named<int>> commands;
    for (const CLI::App* command : app.get_subcommands({})) commands.push_back({command->get_name().c_str(), 0});
    find_named(commands, word, "command");
}

int execute(int argc, char** argv) {
    CLI::App app("Runs the expert layers of quantized mixture-of-experts models.", "moeq");
    app.set_version_flag("--version", version());
    app.require_subcommand(0, 1);

    bool json = false;
    Report report;
    const auto add_command = [&](const char* name, const char* summary, const std::function<Report()>& command) {
        CLI::App* added = app.add_subcommand(name, summary)->callback([&report, command] { report = command(); });
        added->add_flag("--json", json, "Print one JSON object");
        return added;
    };
    const int own_words = count_own_words(argc, argv);
    ExecArguments to_exec{.plugin = {}, .command = argv + own_words};
    CLI::App& exec_command =
        *app.add_subcommand("exec", "Start a llama.cpp program with the plug-in: exec -- llama-server -m model.gguf");
    exec_command.callback([&] { exec(to_exec); });
    exec_command
        .add_option("--plugin", to_exec.plugin,
                    "The folder of libggml-moeq.so (default: the one built with this command)")
        ->envname("MOEQ_PLUGIN");
    add_ram_budget(exec_command, to_exec.ram_budget);
    exec_command.add_flag("--require", to_exec.require, "Fail if the plug-in takes nothing");

    CompareArguments to_compare;
    to_compare.flags.assign(argv + std::min(own_words + 1, argc), argv + argc);
    InspectArguments to_inspect;
    RunArguments to_run;
    VerifyArguments to_verify;
    BenchArguments to_bench;
    add_compare(*add_command("compare", "Time a model in your llama.cpp, with and without moeq",
                             [&] { return compare(to_compare); }),
                to_compare);
    add_inspect(*add_command("inspect", "Tell whether a model fits, how fast it will be, and its MoE layers",
                             [&] { return inspect(to_inspect); }),
                to_inspect);
    add_command("info", "Show the CPU, its paths, your llama.cpp and the formats", info);
    add_run(*add_command("run", "Run one layer on an array", [&] { return run(to_run); }), to_run);
    add_verify(*add_command("verify", "Compare with float64", [&] { return verify(to_verify); }), to_verify);
    const auto bench_or_contest = [&] {
        if (to_bench.against.empty() && to_bench.against_tile.empty()) return bench(to_bench);
        to_bench.program = argv[0];
        to_bench.words = workload_words(*app.get_subcommand("bench"));
        return contest(to_bench);
    };
    add_bench(*add_command("bench", "Time a layer", bench_or_contest), to_bench);
    if (argc > 1) check_command(app, argv[1]);

    try {
        app.parse(own_words, argv);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? 0 : kError;
    }
    if (app.get_subcommands().empty()) {
        fmt::print(stderr, "{}", app.help());
        return kError;
    }
    fmt::print(report.to_standard_error ? stderr : stdout, "{}",
               json && !report.json.is_null() ? report.json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n"
                                              : report.text);
    if (std::fflush(stdout) != 0) fail(Status::io, "cannot write to standard output");
    return report.passed ? 0 : kCheckFailed;
}

}  // namespace
}  // namespace moeq::cli

int main(int argc, char** argv) {
    try {
        return moeq::cli::execute(argc, argv);
    } catch (const std::bad_alloc&) {
        std::fputs("moeq: out of memory\n", stderr);
    } catch (const std::exception& error) {
        std::fprintf(stderr, "moeq: %s\n", error.what());
    }
    return moeq::cli::kError;
}
