// `moeq exec` preloads this library to load the plug-in beside it, since several of llama.cpp's programs never read
// GGML_BACKEND_PATH. Child processes inherit it, so it must do no harm in a program that has no ggml.

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void load_plugin(void (*register_backend)(void*)) {
    // The library's run path has its own folder.
    void* plugin = dlopen("libggml-moeq.so", RTLD_NOW | RTLD_LOCAL);
    void* (*init)(void) = plugin != NULL ? (void* (*)(void))dlsym(plugin, "ggml_backend_init") : NULL;
    if (init == NULL) {
        fprintf(stderr, "moeq: not active: %s\n", dlerror());
        return;
    }
    void* registry = init();
    if (registry != NULL) register_backend(registry);
}

__attribute__((constructor)) static void start(void) {
    void (*register_backend)(void*) = (void (*)(void*))dlsym(RTLD_DEFAULT, "ggml_backend_register");
    size_t (*count_backends)(void) = (size_t (*)(void))dlsym(RTLD_DEFAULT, "ggml_backend_reg_count");
    void (*load_all)(void) = (void (*)(void))dlsym(RTLD_DEFAULT, "ggml_backend_load_all");
    if (register_backend != NULL && count_backends != NULL && load_all != NULL) {
        // A host whose back ends are all plug-ins loads them only if it finds none registered.
        if (count_backends() == 0) load_all();
        load_plugin(register_backend);
        return;
    }
    const char* started = getenv("MOEQ_EXEC_PID");
    if (started != NULL && strtol(started, NULL, 10) == getpid()) {
        fprintf(stderr,
                "moeq: not active in %s, which does not use ggml as a shared library. Programs that it starts may\n",
                program_invocation_short_name);
    }
}
