#include "support/file_version.hpp"

#include <sys/stat.h>

#include <system_error>

#include "support/errors.hpp"

namespace moeq {
namespace {

FileVersion version_in(const struct stat& status) {
#ifdef __APPLE__
    const timespec written = status.st_mtimespec;
#else
    const timespec written = status.st_mtim;
#endif
    return {static_cast<uint64_t>(status.st_dev), status.st_ino, status.st_size,
            written.tv_sec * 1'000'000'000 + written.tv_nsec};
}

void compare(const FileVersion& then, const FileVersion& now, const std::filesystem::path& path) {
    if (now == then) return;
    const bool is_another = now.device != then.device || now.inode != then.inode;
    const char* what = is_another ? "replaced" : (now.size < then.size ? "cut short" : "changed");
    fail(Status::bad_file, printable(path.native()), ": was ", what, " while in use. Load the model again");
}

}  // namespace

void fail_on_file(const char* action, const std::filesystem::path& path, int system_error) {
    const std::string reason = std::generic_category().message(system_error);
    throw Error(Status::io, concat("cannot ", action, " ", printable(path.native()), ": ", reason), system_error);
}

FileVersion FileVersion::of(int descriptor) {
    struct stat status{};
    return fstat(descriptor, &status) == 0 ? version_in(status) : FileVersion();
}

void FileVersion::check(int descriptor, const std::filesystem::path& path) const {
    compare(*this, of(descriptor), path);
    check(path);
}

void FileVersion::check(const std::filesystem::path& path) const {
    if (struct stat status{}; stat(path.c_str(), &status) == 0) compare(*this, version_in(status), path);
}

void FileVersion::check_not_cut_short(const std::filesystem::path& path) const {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) return;
    const FileVersion now = version_in(status);
    if (now.device == device && now.inode == inode && now.size < size) compare(*this, now, path);
}

}  // namespace moeq
