#include "stream/disk_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace moeq::stream {

DiskFile::DiskFile(const std::filesystem::path& path)
    : path_(absolute(path)), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail_on_file("open", path_, errno);
    version_ = FileVersion::of(descriptor_);
#ifdef __APPLE__
    is_direct_ = fcntl(descriptor_, F_NOCACHE, 1) == 0;
#else
    is_direct_ = fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
    if (!is_direct_) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
#endif
}

DiskFile::~DiskFile() { close(descriptor_); }

void DiskFile::read(int64_t offset, int64_t bytes, uint8_t* to) const {
    const int64_t needed = std::min(bytes, version_.size - offset);
    int64_t done = 0;
    while (done < needed) {
        const ssize_t count = pread(descriptor_, to + done, bytes - done, offset + done);
        if (count < 0 && errno == EINTR) continue;
        const int error = count < 0 ? errno : EIO;
        if (count <= 0) {
            version_.check(descriptor_, path_);  // which knows the likelier cause
            fail_on_file("read", path_, error);
        }
        done += count;
    }
    // A write changes the file's time before its bytes, so a check after the read misses none.
    version_.check(descriptor_, path_);
#ifndef __APPLE__
    if (!is_direct_) posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_DONTNEED);
#endif
}

}  // namespace moeq::stream
