// AddressSanitizer knows nothing of mappings, so these tell it where each one ends within its last page.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
extern "C" {

void* __real_mmap(void* address, size_t bytes, int protection, int flags, int file, off_t offset);
int __real_munmap(void* address, size_t bytes);

void* __wrap_mmap(void* address, size_t bytes, int protection, int flags, int file, off_t offset) {
    void* mapped = __real_mmap(address, bytes, protection, flags, file, offset);
    if (mapped != MAP_FAILED) __asan_poison_memory_region(static_cast<char*>(mapped) + bytes, -bytes % getpagesize());
    return mapped;
}

int __wrap_munmap(void* address, size_t bytes) {
    __asan_unpoison_memory_region(static_cast<char*>(address) + bytes, -bytes % getpagesize());
    return __real_munmap(address, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier)
