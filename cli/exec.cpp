#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "commands.hpp"
#include "support/errors.hpp"

namespace moeq::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPlugin = "libggml-moeq.so";
constexpr const char* kPreload = "libmoeq-preload.so";

/// As named, or beside this program in a build, or where it is installed.
fs::path find_folder(const std::string& named) {
    const fs::path own = fs::read_symlink("/proc/self/exe").parent_path();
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

}  // namespace

void exec(const ExecArguments& arguments) {
    require(arguments.command[0] != nullptr, "exec needs a program: moeq exec -- llama-server -m model.gguf");
    const fs::path folder = find_folder(arguments.plugin);
    require(folder.string().find_first_of(":;") == std::string::npos, "the system cannot preload from '",
            printable(folder.string()), "', since it has a colon or semicolon");
    // LD_PRELOAD splits at spaces too, and the library path does not.
    const bool has_space = folder.string().find(' ') != std::string::npos;
    if (has_space) append_to_list("LD_LIBRARY_PATH", folder);
    append_to_list("LD_PRELOAD", has_space ? kPreload : (folder / kPreload).string());
    setenv("MOEQ_EXEC_PID", std::to_string(getpid()).c_str(), 1);
    execvp(arguments.command[0], arguments.command);
    const char* reason = std::strerror(errno);
    fail(Status::io, "cannot run ", quote(arguments.command[0]), ": ", reason);
}

}  // namespace moeq::cli
