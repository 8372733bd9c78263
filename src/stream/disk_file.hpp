#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "support/file_version.hpp"

namespace moeq::stream {

/// Offsets, sizes and addresses of reads are multiples of this.
inline constexpr int64_t kSector = 4096;

/// A file that is read past the page cache, and must stay as it was when it was opened.
class DiskFile {
  public:
    explicit DiskFile(const std::filesystem::path& path);
    DiskFile(const DiskFile&) = delete;
    ~DiskFile();

    const FileVersion& version() const { return version_; }
    /// Only the last sector may pass the file's end. Any thread may call. An error names the file.
    void read(int64_t offset, int64_t bytes, uint8_t* to) const;

  private:
    std::filesystem::path path_;
    int descriptor_;
    bool is_direct_ = false;
    FileVersion version_;
};

}  // namespace moeq::stream
