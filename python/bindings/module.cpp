#include "bindings.hpp"
#include "support/system.hpp"

namespace moeq::python {
namespace {

void bind_errors(nb::module_& module) {
    const auto define = [&](const char* name, const char* doc) {
        // Never freed, since the translator may run until the interpreter ends.
        PyObject* type =
            PyErr_NewExceptionWithDoc((std::string("moeq.") + name).c_str(), doc, PyExc_ValueError, nullptr);
        module.attr(name) = nb::borrow(type);
        return type;
    };
    static PyObject* const bad_file = define("FileFormatError", "A file is damaged, or of another kind.");
    static PyObject* const unsupported = define("UnsupportedError", "This build or machine cannot do that.");
    nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
        try {
            std::rethrow_exception(thrown);
        } catch (const Error& error) {
            const nb::object message =
                nb::steal(PyUnicode_DecodeUTF8(error.what(), std::ssize(std::string_view(error.what())), "replace"));
            switch (error.status()) {
                case Status::invalid_argument: return PyErr_SetObject(PyExc_ValueError, message.ptr());
                case Status::bad_file: return PyErr_SetObject(bad_file, message.ptr());
                case Status::unsupported: return PyErr_SetObject(unsupported, message.ptr());
                case Status::out_of_memory: return PyErr_SetObject(PyExc_MemoryError, message.ptr());
                case Status::io:
                    return PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.system_error(), message).ptr());
            }
        }
    });
}

void bind_context(nb::module_& module) {
    const nb::arg given;
    nb::class_<Context>(module, "Context")
        .def_static(
            "make",
            [](bool shared, int threads, const std::string& device, int partitions, const std::string& isa,
               std::optional<int64_t> vram_budget, int64_t stream_tokens, std::optional<int64_t> ram_budget) {
                const ContextOptions options{threads,     device,        partitions, isa,       {},
                                             vram_budget, stream_tokens, false,      ram_budget};
                return shared ? Context::shared(options) : Context(options);
            },
            given, given, given, given, given, nb::arg().none(), given, nb::arg().none())
        .def("cache_stats", [](const Context& context) { return numbers_of(context.cache_stats()); })
        .def("take_bad_id_flag", &Context::take_bad_id_flag)
        .def("routing_counts", &Context::routing_counts, WithoutGil())
        .def("set_routing_counts", &Context::set_routing_counts, WithoutGil())
        .def("rebalance", &Context::rebalance, WithoutGil())
        .def("resident_experts", &Context::resident_experts, WithoutGil())
        .def_prop_ro("threads", &Context::threads)
        .def_prop_ro("partitions", &Context::partitions)
        .def_prop_ro("device", &Context::device)
        .def_prop_ro("isa", &Context::isa)
        .def_prop_ro("scratch_bytes", &Context::scratch_bytes);
    nb::class_<Options>(module, "Options")
        .def_prop_ro("device", [](const Options& options) { return options.context.device(); })
        .def_prop_ro("threads", [](const Options& options) { return options.context.threads(); })
        .def_ro("repack", &Options::repack)
        .def_static("make", [](const Context& context, std::string_view precision, std::string_view kernel,
                               bool batch_invariant, bool repack) {
            return Options{context, parse_precision(precision), parse_kernel(kernel), batch_invariant, repack};
        });
}

}  // namespace
}  // namespace moeq::python

NB_MODULE(_core, module) {
    using namespace moeq;
    nanobind::set_leak_warnings(false);  // a daemon thread's objects outlive Python
    module.def("version", version);
    module.def("spare_memory", spare_memory);
    module.def("ram_budget_setting", ram_budget_setting);
    module.def("parse_bytes", parse_bytes);
    module.def("devices", devices);
    module.def("release_affinity", release_affinity);
    module.def("isas", isas);
    module.def("formats", [] {
        std::vector<std::string> names;
        for (const Format format : formats()) names.emplace_back(format.name());
        return names;
    });
    module.def("format_name", [](std::string_view format) { return Format(format).name(); });
    module.def("block_bytes", [](std::string_view format) { return Format(format).block_bytes(); });
    module.def("has_block_scales", [](std::string_view format) { return Format(format).has_block_scales(); });
    module.def("supports", [](std::string_view format, std::string_view device) { return supports(format, device); });
    python::bind_errors(module);
    python::bind_arrays(module);
    python::bind_context(module);
    python::bind_weights(module);
    python::bind_operators(module);
    python::bind_attention(module);
    python::bind_checkpoint(module);
    python::bind_stream_call(module);
}
