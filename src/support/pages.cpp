#include "support/pages.hpp"

#include <sys/mman.h>

#include "support/arithmetic.hpp"
#include "support/errors.hpp"

namespace moeq {

Pages::Pages(size_t bytes, const char* purpose) : size_(bytes) {
    if (bytes == 0) return;
    constexpr size_t kHugePage = size_t{2} << 20;
    const bool huge = bytes >= kHugePage;
    const size_t mapped = bytes + (huge ? kHugePage : 0);  // room to align; pages never touched cost nothing
    void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) fail(Status::out_of_memory, "cannot allocate ", bytes, " bytes for ", purpose);
    mapping_.reset(base, [mapped](void* address) { munmap(address, mapped); });
    data_ = static_cast<uint8_t*>(base);
    if (huge) {
        const auto address = reinterpret_cast<uintptr_t>(base);
        data_ += round_up(address, kHugePage) - address;
#ifdef MADV_HUGEPAGE
        madvise(data_, bytes, MADV_HUGEPAGE);
#endif
    }
}

}  // namespace moeq
