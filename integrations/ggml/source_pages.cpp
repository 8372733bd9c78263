#include "source_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

namespace moeq::plugin {

std::optional<FileMapping> find_mapping(std::span<const std::byte> bytes) {
    const auto first = reinterpret_cast<uintptr_t>(bytes.data());
    std::ifstream maps("/proc/self/maps");
    std::optional<FileMapping> found;
    uintptr_t reached = first;
    // Advice on a part of a mapping gives that part a line of its own.
    for (std::string line; reached < first + bytes.size() && std::getline(maps, line);) {
        uintptr_t begin = 0, end = 0;
        int64_t offset = 0;
        char dash = 0;
        std::string permissions, device, inode, path;
        std::istringstream fields(line);
        std::getline(fields >> std::hex >> begin >> dash >> end >> permissions >> offset >> device >> inode >> std::ws,
                     path);
        if (reached < begin || reached >= end) continue;
        for (size_t at = 0; (at = path.find("\\012")) != std::string::npos;) path.erase(at, 3)[at] = '\n';
        const FileMapping here{path, bytes, offset + static_cast<int64_t>(first - begin)};
        // A private mapping may hold changes that its file lacks.
        if (!permissions.ends_with('s') || (found && (found->path != here.path || found->offset != here.offset)))
            return {};
        found = here;
        reached = end;
    }
    return reached >= first + bytes.size() ? found : std::nullopt;
}

void release_pages(std::span<const std::byte> bytes) {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const size_t skipped = -reinterpret_cast<uintptr_t>(bytes.data()) % page;
    if (bytes.size() <= skipped) return;
    // It fails on locked pages, which are meant to stay.
    madvise(const_cast<std::byte*>(bytes.data()) + skipped, (bytes.size() - skipped) / page * page, MADV_DONTNEED);
}

}  // namespace moeq::plugin
