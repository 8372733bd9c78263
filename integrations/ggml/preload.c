// `moeq exec` preloads this library to load the plug-in beside it, since several of llama.cpp's programs never read
// GGML_BACKEND_PATH. It stands in for the function that a host calls before it chooses devices. By then the host has
// opened ggml and its back ends, however late. Child processes inherit it, and one with no ggml never calls it.

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "exec.h"

typedef size_t CountDevices(void);
__attribute__((visibility("default"))) CountDevices ggml_backend_dev_count;

static const char kName[] = "ggml_backend_dev_count";

/// The plug-in's, once it serves a host.
static bool (*_Atomic wants_file_read)(int file) = NULL;

static void refuse(const char* subject, const char* reason) {
    fprintf(stderr, "moeq: not active: %s%s\n", subject, reason);
    if (getenv(MOEQ_MODE_VARIABLE) != NULL) _exit(MOEQ_FAILED_STATUS);
}

/// In a library that is loaded, or those that it needs.
static void* find_in(const char* path) {
    void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (library == NULL) return NULL;
    void* found = dlsym(library, kName);
    dlclose(library);
    return found != (void*)ggml_backend_dev_count ? found : NULL;
}

/// The function that the caller would have had without this library. A tail call hides the caller.
static void* find_hosts(const void* caller) {
    void* found = dlsym(RTLD_NEXT, kName);
    Dl_info holder;
    if (found == NULL && dladdr(caller, &holder) != 0) found = find_in(holder.dli_fname);
    for (const struct link_map* next = _r_debug.r_map; found == NULL && next != NULL; next = next->l_next)
        found = find_in(next->l_name);
    return found;
}

/// False if it is too early.
static bool attach(const void* address_in_host) {
    Dl_info own;
    char path[PATH_MAX] = "";
    if (dladdr(kName, &own) != 0) {
        const char* slash = strrchr(own.dli_fname, '/');
        const int folder = slash != NULL ? (int)(slash + 1 - own.dli_fname) : 0;
        snprintf(path, sizeof path, "%.*slibggml-moeq.so", folder, own.dli_fname);
    }
    void* plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    bool (*attach_to)(const void*) = plugin != NULL ? (bool (*)(const void*))dlsym(plugin, "moeq_ggml_attach") : NULL;
    if (attach_to == NULL) {
        refuse("", dlerror());
        return true;
    }
    wants_file_read = (bool (*)(int))dlsym(plugin, "moeq_ggml_wants_file_read");
    return attach_to(address_in_host);
}

/// Keeps llama.cpp from reading all of a model whose experts will be streamed. It makes the system call itself, since
/// an allocator may be the caller.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) void* mmap(void* address, size_t bytes, int access, int flags, int file,
                                                  off_t offset) {
    const bool is_model = flags == (MAP_SHARED | MAP_POPULATE) && access == PROT_READ && offset == 0;
    if (is_model && wants_file_read != NULL && !wants_file_read(file)) flags = MAP_SHARED;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return (void*)syscall(SYS_mmap, address, bytes, (long)access, (long)flags, (long)file, offset);
}

size_t ggml_backend_dev_count(void) {
    static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    static bool attaching = false;  // which asks for devices too
    static void* attached = NULL;
    void* const hosts = find_hosts(__builtin_return_address(0));
    if (hosts == NULL) return 0;
    pthread_mutex_lock(&mutex);
    if (attached == NULL && !attaching) {
        attaching = true;
        if (attach(hosts)) attached = hosts;
        attaching = false;
    }
    pthread_mutex_unlock(&mutex);
    return ((CountDevices*)hosts)();
}

/// For hosts that will never call the function above. Only one with llama in its name is searched for a static ggml,
/// since reading every program that a script starts would slow them all.
__attribute__((constructor)) static void start(void) {
    if (dlsym(RTLD_NEXT, "llama_backend_init") != NULL && dlsym(RTLD_NEXT, kName) == NULL)
        refuse(program_invocation_short_name,
               " has a ggml that takes no plug-ins, as ik_llama.cpp's is. Use llama.cpp");
    dlerror();  // which the program may ask next
    const char* searched = getenv(MOEQ_PID_VARIABLE);
    const bool is_new = searched == NULL || strtol(searched, NULL, 10) != getpid();
    if (is_new && strstr(program_invocation_short_name, "llama") != NULL && has_static_ggml("/proc/self/exe"))
        refuse(program_invocation_short_name, " " MOEQ_STATIC_GGML);
}
