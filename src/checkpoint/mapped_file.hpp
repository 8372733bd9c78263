#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "support/compiler.hpp"
#include "support/errors.hpp"
#include "support/file_version.hpp"

namespace moeq {

/// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
  public:
    MOEQ_TOOLS_API explicit MappedFile(const std::filesystem::path& path);

    const std::filesystem::path& path() const { return path_; }
    std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(mapping_.get()), size_}; }
    std::string_view text() const { return {static_cast<const char*>(mapping_.get()), size_}; }
    bool holds(std::span<const std::byte> part) const {
        return reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(mapping_.get()) < size_;
    }
    const std::shared_ptr<const void>& owner() const { return mapping_; }
    /// The path, wherever the working folder is now.
    const std::filesystem::path& whole_path() const { return whole_path_; }
    /// Throws unless that path still names the file as it was mapped, or nothing.
    void check_unchanged() const { version_.check(whole_path_); }
    /// Throws only where reading the mapping would end the process.
    void check_not_cut_short() const { version_.check_not_cut_short(whole_path_); }

    /// Throws an error that begins with the file's name.
    template <class... Parts>
    [[noreturn]] void reject(const Parts&... message) const {
        fail(Status::bad_file, printable(path_.native()), ": ", message...);
    }

    /// The same for a file that is sound, and beyond moeq.
    template <class... Parts>
    [[noreturn]] void refuse(const Parts&... message) const {
        fail(Status::unsupported, printable(path_.native()), ": ", message...);
    }

    /// Gives back the pages of part of a mapping. They are read again if they are touched again.
    static void release(std::span<const std::byte> part);

  private:
    std::filesystem::path path_;
    std::filesystem::path whole_path_;
    FileVersion version_;
    std::shared_ptr<const void> mapping_;
    size_t size_ = 0;
};

}  // namespace moeq
