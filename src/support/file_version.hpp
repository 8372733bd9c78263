#pragma once

#include <cstdint>
#include <filesystem>

namespace moeq {

[[noreturn]] void fail_on_file(const char* action, const std::filesystem::path& path, int system_error);

/// What tells a file from another, and from itself after a change.
struct FileVersion {
    uint64_t device = 0;
    uint64_t inode = 0;
    int64_t size = 0;
    int64_t written = 0;  ///< In nanoseconds.

    static FileVersion of(int descriptor);
    /// Throws if the file has changed, or another has taken its path. It may have been moved or deleted.
    void check(int descriptor, const std::filesystem::path& path) const;
    /// The same for a file that is not open.
    void check(const std::filesystem::path& path) const;
    void check_not_cut_short(const std::filesystem::path& path) const;

    auto operator<=>(const FileVersion&) const = default;
};

}  // namespace moeq
