#include <cstdio>

#include "capi/bridge.hpp"

using namespace moeq;
using namespace moeq::capi;

namespace {

thread_local char last_error[2048];  // fixed, so that reporting cannot fail

}  // namespace

moeq_status capi::report(moeq_status status, const char* message) noexcept {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
}

const char* moeq_version() { return version(); }

const char* moeq_last_error() { return last_error; }

const char* moeq_format_name(size_t index) {
    return guard_value<const char*>(nullptr,
                                    [&] { return index < formats().size() ? formats()[index].name() : nullptr; });
}

const char* moeq_isa_name(size_t index) {
    return guard_value<const char*>(nullptr, [&] {
        static const std::vector<std::string> names = isas();
        return index < names.size() ? names[index].c_str() : nullptr;
    });
}

const char* moeq_format_from_gguf_type(int32_t type) {
    const std::optional<Format> format = Format::from_gguf_type(type);
    return format ? format->name() : nullptr;
}

moeq_status moeq_format_row_bytes(const char* format, int64_t cols, int64_t* bytes) {
    return guard([&] { non_null(bytes, "bytes") = Format(format).row_bytes(cols); });
}

int32_t moeq_supports(const char* format, const char* device) {
    return guard_value(0, [&] { return supports(format, device != nullptr ? device : "cpu") ? 1 : 0; });
}

moeq_status moeq_context_create(const moeq_context_options* options, moeq_context** out) {
    return create(out, [&] {
        const auto given = widen<moeq_context_options>(options, MOEQ_CONTEXT_OPTIONS_INIT, "options");
        ContextOptions converted{.threads = given.threads, .partitions = given.partitions};
        if (given.device != nullptr) converted.device = given.device;
        if (given.isa != nullptr) converted.isa = given.isa;
        if (given.executor != nullptr) converted.executor = std::bind_front(given.executor, given.executor_data);
        return Context(converted);
    });
}

void moeq_context_free(moeq_context* context) { delete context; }

int32_t moeq_context_threads(const moeq_context* context) {
    return guard_value(0, [&] { return to_cpp(context).threads(); });
}

const char* moeq_context_isa(const moeq_context* context) {
    return guard_value<const char*>(nullptr, [&] { return to_cpp(context).isa(); });
}
