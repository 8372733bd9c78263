// GNU OpenMP is not instrumented, so ThreadSanitizer must be told what a parallel region orders: its start comes
// before every thread's work, and every thread's work before its end.

#include <sanitizer/tsan_interface.h>

namespace {

struct Region {
    void (*body)(void*);
    void* data;
    char started, ended;
};

void run_member(void* address) {
    auto* region = static_cast<Region*>(address);
    __tsan_acquire(&region->started);
    region->body(region->data);
    __tsan_release(&region->ended);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
extern "C" void __real_GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);

extern "C" void __wrap_GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
    Region region{body, data, 0, 0};
    __tsan_release(&region.started);
    __real_GOMP_parallel(run_member, &region, threads, flags);
    __tsan_acquire(&region.ended);
}
// NOLINTEND(bugprone-reserved-identifier)
