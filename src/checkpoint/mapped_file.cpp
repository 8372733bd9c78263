#include "checkpoint/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "support/names.hpp"

namespace moeq {

MappedFile::MappedFile(const std::filesystem::path& path) : path_(path) {
    const auto fail_to = [&](const char* action, int error) { fail_on_file(action, path, error); };
    require(path.native().find('\0') == std::string::npos, "path ", quote(path.native()), " has a null character");
    int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe must not block the call
    if (descriptor < 0) fail_to("open", errno);
    const std::unique_ptr<int, void (*)(const int*)> closer(&descriptor, [](const int* open) { close(*open); });

    struct stat status{};
    if (fstat(descriptor, &status) != 0) fail_to("read", errno);
    if (!S_ISREG(status.st_mode)) reject(S_ISDIR(status.st_mode) ? "is a folder, not a file" : "is not a regular file");
    if (status.st_size == 0) reject("is empty");
    whole_path_ = absolute(path);
    version_ = FileVersion::of(descriptor);
    size_ = static_cast<size_t>(status.st_size);
    void* address = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
    if (address == MAP_FAILED) fail_to("map", errno);
    mapping_.reset(address, [size = size_](void* mapped) { munmap(mapped, size); });
    // What a download leaves in place of a file of any kind.
    if (text().starts_with("version https://git-lfs")) reject("is a Git LFS pointer: run `git lfs pull`");
    if (same_name(text().substr(0, 14), "<!DOCTYPE html")) reject("is a web page: download the file itself");
}

void MappedFile::release(std::span<const std::byte> part) {
    const size_t into_page = reinterpret_cast<uintptr_t>(part.data()) % sysconf(_SC_PAGESIZE);
    madvise(const_cast<std::byte*>(part.data() - into_page), part.size() + into_page, MADV_DONTNEED);
}

}  // namespace moeq
