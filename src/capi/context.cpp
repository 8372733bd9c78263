#include <cstdio>

#include "capi/bridge.hpp"
#include "support/lasting.hpp"

using namespace moeq;
using namespace moeq::capi;

namespace {

thread_local char last_error[2048];  // fixed, so that reporting cannot fail

/// Calls `visit` with each of the layers' numbers and its counterpart in the flat array.
template <class Number>
void zip_flat(PerExpert& layers, std::span<Number> flat, auto visit) {
    size_t count = 0;
    for (const auto& layer : layers) count += layer.size();
    require(flat.size() == count, "count is ", flat.size(), ", and the layers have ", count, " experts");
    count = 0;
    for (auto& layer : layers) {
        for (int64_t& number : layer) visit(number, flat[count++]);
    }
}

void flatten(PerExpert layers, std::span<int64_t> flat) {
    zip_flat(layers, flat, [](int64_t from, int64_t& to) { to = from; });
}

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
        static const auto& names = lasting(isas());
        return index < names.size() ? names[index].c_str() : nullptr;
    });
}

const char* moeq_device_name(size_t index) {
    return guard_value<const char*>(nullptr, [&] {
        static const auto& names = lasting(devices());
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
        if (given.vram_budget != nullptr) converted.vram_budget = *given.vram_budget;
        converted.stream_tokens = given.stream_tokens;
        if (given.ram_budget != 0) converted.ram_budget = given.ram_budget;
        return Context(converted);
    });
}

void moeq_context_free(moeq_context* context) { delete context; }

int32_t moeq_context_threads(const moeq_context* context) {
    return guard_value(0, [&] { return to_cpp(context).threads(); });
}

int32_t moeq_context_partitions(const moeq_context* context) {
    return guard_value(0, [&] { return to_cpp(context).partitions(); });
}

const char* moeq_context_isa(const moeq_context* context) {
    return guard_value<const char*>(nullptr, [&] { return to_cpp(context).isa(); });
}

int32_t moeq_context_take_bad_id_flag(const moeq_context* context) {
    return guard_value(0, [&] { return to_cpp(context).take_bad_id_flag() ? 1 : 0; });
}

moeq_status moeq_context_routing_counts(const moeq_context* context, int64_t* counts, size_t count) {
    return guard([&] { flatten(to_cpp(context).routing_counts(), to_span(counts, count, "counts")); });
}

moeq_status moeq_context_set_routing_counts(const moeq_context* context, const int64_t* counts, size_t count) {
    return guard([&] {
        PerExpert layers = to_cpp(context).routing_counts();
        zip_flat(layers, to_span(counts, count, "counts"), [](int64_t& to, int64_t from) { to = from; });
        to_cpp(context).set_routing_counts(layers);
    });
}

moeq_status moeq_context_resident_experts(const moeq_context* context, int64_t* resident, size_t count) {
    return guard([&] { flatten(to_cpp(context).resident_experts(), to_span(resident, count, "resident")); });
}

moeq_status moeq_context_rebalance(const moeq_context* context) {
    return guard([&] { to_cpp(context).rebalance(); });
}
