#include "source_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

namespace moeq::plugin {

bool is_file_backed(std::span<const std::byte> bytes) {
    const auto first = reinterpret_cast<uintptr_t>(bytes.data());
    std::ifstream maps("/proc/self/maps");
    // begin-end permissions offset device inode path
    for (std::string line; std::getline(maps, line);) {
        uintptr_t begin = 0, end = 0;
        char dash = 0;
        std::string permissions;
        std::istringstream(line) >> std::hex >> begin >> dash >> end >> permissions;
        // A private mapping may hold changes that its file lacks.
        if (begin <= first && first < end) return first + bytes.size() <= end && permissions.ends_with('s');
    }
    return false;
}

void release_pages(std::span<const std::byte> bytes) {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const size_t skipped = -reinterpret_cast<uintptr_t>(bytes.data()) % page;
    if (bytes.size() <= skipped) return;
    // It fails on locked pages, which are meant to stay.
    madvise(const_cast<std::byte*>(bytes.data()) + skipped, (bytes.size() - skipped) / page * page, MADV_DONTNEED);
}

}  // namespace moeq::plugin
