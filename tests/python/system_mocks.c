// Preloaded by test_streaming.py. MOCK_MEMINFO names a file that stands for /proc/meminfo, and MOCK_READS says what
// becomes of reads at an offset: "short", "end", or an errno.

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

FILE* fopen64(const char* path, const char* mode) {
    const char* mock = getenv("MOCK_MEMINFO");
    FILE* (*real)(const char*, const char*) = (FILE * (*)(const char*, const char*)) dlsym(RTLD_NEXT, "fopen64");
    return real(mock != NULL && strcmp(path, "/proc/meminfo") == 0 ? mock : path, mode);
}

ssize_t pread(int file, void* to, size_t bytes, off_t offset) {
    const char* fate = getenv("MOCK_READS");
    if (fate == NULL) return syscall(SYS_pread64, file, to, bytes, offset);
    if (strcmp(fate, "short") == 0) return syscall(SYS_pread64, file, to, bytes < 4096 ? bytes : 4096, offset);
    if (strcmp(fate, "end") == 0) return 0;
    errno = (int)strtol(fate, NULL, 10);
    return -1;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
