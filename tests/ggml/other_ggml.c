// Preloaded, this makes the host's ggml look like another one.

#include <stdlib.h>

__attribute__((visibility("default"))) const char* ggml_version(void) { return getenv("OTHER_GGML_VERSION"); }

__attribute__((visibility("default"))) const char* ggml_op_name(int op) {
    (void)op;
    return "MOVED";
}
