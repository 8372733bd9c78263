// Two builds, or two tiles, take short turns at one workload, so that whatever disturbs the machine disturbs both.

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>

#include "commands.hpp"
#include "support/errors.hpp"
#include "terminal.hpp"

extern char** environ;  // NOLINT(readability-redundant-declaration): macOS has it in no header

namespace moeq::cli {
namespace {

/// Long enough for a program's idle threads to stop spinning.
constexpr std::chrono::milliseconds kRest(30);

/// A `moeq bench --paced` of its own.
class Contestant {
  public:
    Contestant(std::string program, const std::string& tile, const BenchArguments& arguments)
        : program_(std::move(program)) {
        std::vector<std::string> words = {program_, "bench", "--paced",
                                          fmt::format("--seconds={}", arguments.seconds / arguments.rounds)};
        if (!tile.empty()) words.push_back("--tile=" + tile);
        words.insert(words.end(), arguments.words.begin(), arguments.words.end());
        std::vector<char*> argv(words.size() + 1);
        std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });

        int in[2], out[2];
        if (pipe(in) != 0 || pipe(out) != 0) fail(Status::io, "cannot make a pipe: ", std::strerror(errno));
        for (const int end : {in[0], in[1], out[0], out[1]}) fcntl(end, F_SETFD, FD_CLOEXEC);
        requests_.reset(fdopen(in[1], "w"));
        answers_.reset(fdopen(out[0], "r"));
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, in[0], STDIN_FILENO);
        posix_spawn_file_actions_adddup2(&actions, out[1], STDOUT_FILENO);
        const int error = posix_spawnp(&process_, argv[0], &actions, nullptr, argv.data(), environ);
        posix_spawn_file_actions_destroy(&actions);
        close(in[0]);
        close(out[1]);
        if (error != 0) fail(Status::io, "cannot start ", quote(program_), ": ", std::strerror(error));
    }
    Contestant(const Contestant&) = delete;
    ~Contestant() {
        kill(process_, SIGTERM);
        waitpid(process_, nullptr, 0);
    }

    /// The milliseconds of each stage, and of all.
    Json take_turn(int tokens) {
        std::this_thread::sleep_for(kRest);
        std::fprintf(requests_.get(), "%d\n", tokens);
        std::fflush(requests_.get());
        char line[4096] = {};
        const Json answer = Json::parse(std::fgets(line, sizeof line, answers_.get()) ? line : "", nullptr, false);
        if (!answer.contains("stage_ms")) fail(Status::io, quote(program_), " did not answer as `moeq bench` does");
        Json times = answer["stage_ms"];
        times["all"] = answer["ms"];
        return times;
    }

  private:
    using File = std::unique_ptr<FILE, int (*)(FILE*)>;

    std::string program_;
    File requests_{nullptr, std::fclose};
    File answers_{nullptr, std::fclose};
    pid_t process_ = 0;
};

double median(std::vector<double> values) {
    std::ranges::sort(values);
    return values[values.size() / 2];
}

/// `turns` has ours and theirs for each round.
Json compare_stage(const std::vector<std::array<Json, 2>>& turns, const std::string& stage) {
    std::vector<double> ours, theirs, ratios;
    for (const auto& [our, their] : turns) {
        ours.push_back(our[stage]);
        theirs.push_back(their.value(stage, 0.0));
        ratios.push_back(ours.back() > 0 ? theirs.back() / ours.back() : 0);
    }
    return {{"ms", median(ours)}, {"against_ms", median(theirs)}, {"ratio", median(ratios)}};
}

}  // namespace

Report contest(const BenchArguments& arguments) {
    std::signal(SIGPIPE, SIG_IGN);     // a contestant that has failed says why itself
    setenv("KMP_BLOCKTIME", "10", 0);  // or LLVM's OpenMP spins for longer than the rest
    const std::string other = arguments.against.empty() ? arguments.program : arguments.against;
    const std::string& tile = arguments.flags.tile;
    const std::string other_tile = arguments.against_tile.empty() ? tile : arguments.against_tile;
    // One after the other, so that they do not load at once, and an error comes only once.
    Contestant ours(arguments.program, tile, arguments);
    ours.take_turn(1);
    Contestant theirs(other, other_tile, arguments);
    theirs.take_turn(1);

    const Progress progress;
    Json results = Json::array();
    std::vector<std::vector<std::string>> table = {{"tokens", "stage", "ms", "against", "ratio"}};
    for (const int tokens : arguments.tokens) {
        progress.show(concat("timing ", tokens, " tokens"), results.size(), arguments.tokens.size());
        std::vector<std::array<Json, 2>> turns(arguments.rounds);
        for (size_t round = 0; round < turns.size(); ++round) {
            for (const size_t who : {round % 2, 1 - round % 2}) {
                turns[round][who] = (who == 0 ? ours : theirs).take_turn(tokens);
            }
        }
        Json stages;
        for (const auto& [stage, unused] : turns[0][0].items()) {
            const Json& result = stages[stage] = compare_stage(turns, stage);
            if (result["ms"] == 0 && result["against_ms"] == 0) continue;
            const auto fixed = [&](const char* key) { return fmt::format("{:.3f}", result[key].get<double>()); };
            table.push_back({concat(tokens), stage, fixed("ms"), fixed("against_ms"), fixed("ratio")});
        }
        results.push_back({{"tokens", tokens}, {"stages", stages}});
    }
    const auto describe = [](const std::string& program, const std::string& its_tile) {
        return concat(printable(program), its_tile.empty() ? "" : " with tiles of ", printable(its_tile));
    };
    return {{{"tile", tile},
             {"against", other},
             {"against_tile", other_tile},
             {"rounds", arguments.rounds},
             {"results", results}},
            fmt::format("{}, against {}\n\n{}\nMedians of {} rounds. A ratio above 1 means that the first is faster.\n",
                        describe(arguments.program, tile), describe(other, other_tile), format_table(table),
                        arguments.rounds)};
}

}  // namespace moeq::cli
