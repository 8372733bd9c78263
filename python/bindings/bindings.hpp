#pragma once

// moeq._core is the C++ API with NumPy arrays for matrices. The package's Python code shapes the arguments.
// NumPy cannot hand over bfloat16, so here uint16 stands for it.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "moeq/moeq.hpp"
#include "support/interrupts.hpp"

namespace moeq::python {

namespace nb = nanobind;

/// A view that the package has made of an array on a GPU.
struct GpuMatrix {
    Matrix matrix;
};

using Input = std::variant<nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>, GpuMatrix>;
using Output = std::variant<nb::ndarray<nb::ndim<2>, nb::device::cpu>, GpuMatrix>;
/// Contiguous elements, in any shape.
template <class T>
using Flat = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

/// Lets go of the GIL. Python's signal handlers still run during long work, so that Ctrl-C stops it.
class GilRelease {
  public:
    GilRelease();
    GilRelease(const GilRelease&) = delete;
    ~GilRelease();

  private:
    InterruptScope interrupts_;
    PyThreadState* outer_;
};
using WithoutGil = nb::call_guard<GilRelease>;

ConstMatrix to_matrix(const Input& array);
Matrix to_matrix(const Output& array);

inline CallOptions on(uintptr_t stream) {
    return {.stream = reinterpret_cast<void*>(stream)};  // NOLINT(performance-no-int-to-ptr)
}

template <class T>
std::span<T> to_span(const Flat<T>& array) {
    return {array.data(), array.size()};
}

template <class T>
std::span<T> to_span(const std::optional<Flat<T>>& array) {
    return array ? to_span(*array) : std::span<T>();
}

/// The fields in order, or none.
inline std::vector<int64_t> numbers_of(const std::optional<CacheStats>& s) {
    if (!s) return {};
    return {s->budget, s->streamed_bytes, s->held_bytes, s->hits, s->misses, s->bytes_read};
}

void bind_arrays(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_stream_call(nb::module_& module);

}  // namespace moeq::python
