#include "../integrations/ggml/exec.h"

#include <sys/wait.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "commands.hpp"
#include "process.hpp"
#include "support/errors.hpp"
#include "support/system.hpp"

namespace moeq::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPlugin = "libggml-moeq.so";
constexpr const char* kPreload = "libmoeq-preload.so";

/// As named, or beside this program in a build, or where it is installed.
fs::path find_folder(const std::string& named) {
    const fs::path own = fs::path(own_program()).parent_path();
    std::vector<fs::path> folders = {own / "moeq-ggml", own / MOEQ_LIB_FROM_BIN / "moeq-ggml"};
    if (!named.empty())
        folders = {fs::is_regular_file(named) ? fs::absolute(named).parent_path() : fs::absolute(named)};
    for (const fs::path& folder : folders) {
        if (fs::exists(folder / kPlugin) && fs::exists(folder / kPreload)) return fs::canonical(folder);
    }
    fail(Status::io, "found no ", kPlugin, " with its ", kPreload, " in '", printable(folders.back().string()),
         "'. Build them with `make ggml-plugin`, and name their folder with --plugin");
}

void append_to_list(const char* variable, const std::string& item) {
    const char* before = std::getenv(variable);
    setenv(variable, (before != nullptr && *before != 0 ? concat(before, ":", item) : item).c_str(), 1);
}

void preload_from(const fs::path& folder) {
    require(folder.string().find_first_of(":;") == std::string::npos, "the system cannot preload from '",
            printable(folder.string()), "', since it has a colon or semicolon");
    // LD_PRELOAD splits at spaces too, and the library path does not.
    const bool has_space = folder.string().find(' ') != std::string::npos;
    if (has_space) append_to_list("LD_LIBRARY_PATH", folder);
    append_to_list("LD_PRELOAD", has_space ? kPreload : (folder / kPreload).string());
}

[[noreturn]] void become(char** command) {
    setenv(MOEQ_PID_VARIABLE, std::to_string(getpid()).c_str(), 1);
    execvp(command[0], command);
    const char* reason = std::strerror(errno);
    fail(Status::io, "cannot run ", quote(command[0]), ": ", reason);
}

pid_t child = 0;

/// A terminal's signals reach the child too. Those that a process sent to this one do not.
void pass_on(int signal, siginfo_t* origin, void* /*context*/) {
    if (origin->si_code == SI_USER || origin->si_code == SI_QUEUE) kill(child, signal);
}

/// Runs `command` as `child`, which gets the signals that are sent to this process, and dies with it.
void start_child(char** command) {
    // The child may be well under way before this process runs again, so signals wait until there are handlers.
    sigset_t all, usual;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &usual);
    const pid_t parent = getpid();
    child = fork();
    if (child < 0) fail(Status::io, "cannot start ", quote(command[0]), ": ", std::strerror(errno));
    if (child == 0) {
#ifdef __linux__
        prctl(PR_SET_PDEATHSIG, SIGKILL);  // which is the one signal that cannot be passed on
#endif
        if (getppid() != parent) raise(SIGKILL);  // It died too early to be noticed.
        sigprocmask(SIG_SETMASK, &usual, nullptr);
        become(command);
    }

    struct sigaction action{};
    action.sa_sigaction = pass_on;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) sigaction(signal, &action, nullptr);
    sigprocmask(SIG_SETMASK, &usual, nullptr);
}

/// The plug-in ends a host that it cannot serve. Only a parent can tell that the plug-in never met one.
[[noreturn]] void run_and_require(char** command) {
    FILE* const report = std::tmpfile();
    if (report == nullptr) fail(Status::io, "cannot make a temporary file: ", std::strerror(errno));
    // By a path, since a program in between may close what it inherits.
    fcntl(fileno(report), F_SETFD, FD_CLOEXEC);
    setenv(MOEQ_REPORT_VARIABLE, concat("/proc/", getpid(), "/fd/", fileno(report)).c_str(), 1);
    setenv(MOEQ_MODE_VARIABLE, "require", 1);
    start_child(command);
    int status = 0;
    waitpid(child, &status, 0);
    if (status == 0 && lseek(fileno(report), 0, SEEK_END) == 0)
        fail(Status::unsupported, "the plug-in took nothing in ", quote(command[0]), ", and --require was given");
    std::exit(shell_status(status));
}

}  // namespace

std::string own_program() {
    std::error_code absent;
    const fs::path own = fs::read_symlink("/proc/self/exe", absent);
    if (absent) fail(Status::unsupported, "the plug-in for llama.cpp needs Linux");
    return own;
}

void exec(const ExecArguments& arguments) {
    require(arguments.command[0] != nullptr, "exec needs a program: moeq exec -- llama-server -m model.gguf");
    preload_from(find_folder(arguments.plugin));
    release_affinity();
    if (arguments.ram_budget) setenv("MOEQ_RAM_BUDGET", concat(*arguments.ram_budget).c_str(), 1);
    if (const auto program = find_program(arguments.command[0]); program && has_static_ggml(program->c_str())) {
        const std::string message = concat("not active: ", printable(arguments.command[0]), " " MOEQ_STATIC_GGML);
        if (arguments.require || std::getenv(MOEQ_MODE_VARIABLE) != nullptr) fail(Status::unsupported, message);
        std::fprintf(stderr, "moeq: %s\n", message.c_str());
    }
    arguments.require ? run_and_require(arguments.command) : become(arguments.command);
}

}  // namespace moeq::cli
