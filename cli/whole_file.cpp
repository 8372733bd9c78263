#include "whole_file.hpp"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <fstream>

#include "support/errors.hpp"

namespace moeq::cli {
namespace {

namespace fs = std::filesystem;

std::atomic<const char*> unfinished = nullptr;

void remove_unfinished_and_end(int signal) {
    if (const char* path = unfinished) unlink(path);
    std::signal(signal, SIG_DFL);
    std::raise(signal);
}

/// Removes a file when it goes out of scope, or a signal ends the program first.
class Temporary {
  public:
    explicit Temporary(const fs::path& target) : path_(fs::path(target).concat(concat(".", getpid(), ".part"))) {
        unfinished = path_.c_str();
        for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGXFSZ}) {
            if (std::signal(signal, remove_unfinished_and_end) == SIG_IGN) std::signal(signal, SIG_IGN);
        }
    }
    Temporary(const Temporary&) = delete;
    ~Temporary() {
        unlink(path_.c_str());
        unfinished = nullptr;
    }

    const fs::path& path() const { return path_; }

  private:
    fs::path path_;
};

}  // namespace

void write_whole_file(const fs::path& path, std::initializer_list<std::span<const std::byte>> parts) {
    // Renaming would replace a device or a link, not write to it.
    std::error_code error;
    const bool in_place = fs::is_other(fs::status(path, error));
    const fs::path target = fs::is_symlink(path, error) && !in_place ? fs::weakly_canonical(path, error) : path;
    const Temporary temporary(target);
    std::ofstream out(in_place ? target : temporary.path(), std::ios::binary);
    for (const std::span part : parts) out.write(reinterpret_cast<const char*>(part.data()), std::ssize(part));
    out.close();
    error.assign(out ? 0 : errno, std::generic_category());
    if (!error && !in_place) fs::rename(temporary.path(), target, error);
    if (error) {
        throw Error(Status::io, concat("cannot write ", printable(path.native()), ": ", error.message()),
                    error.value());
    }
}

}  // namespace moeq::cli
