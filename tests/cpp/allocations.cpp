#include "allocations.hpp"

#include <cstdlib>
#include <new>

using namespace moeq::test;

// Not inlined, or GCC pairs the `free` below with callers' `new`.
[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
    void* memory = allocations++ != failing_allocation ? std::malloc(bytes) : nullptr;
    live_allocations += memory != nullptr ? 1 : 0;
    return memory;
}

[[gnu::noinline]] void* operator new(size_t bytes) {
    if (void* memory = operator new(bytes, std::nothrow)) return memory;
    throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
    live_allocations -= memory != nullptr ? 1 : 0;
    std::free(memory);
}

[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { operator delete(memory); }
