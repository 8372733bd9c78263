#include "bindings.hpp"
#include "support/names.hpp"

namespace moeq::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype make_dtype(Code code, uint8_t bits) { return {static_cast<uint8_t>(code), bits, 1}; }

template <class Result, class Array>
Result as_matrix(const std::variant<Array, GpuMatrix>& given) {
    if (const auto* on_gpu = std::get_if<GpuMatrix>(&given)) return on_gpu->matrix;
    const auto& array = std::get<Array>(given);
    constexpr std::pair<nb::dlpack::dtype, DType> kTypes[] = {{make_dtype(Code::Float, 32), DType::f32},
                                                              {make_dtype(Code::Float, 16), DType::f16},
                                                              {make_dtype(Code::UInt, 16), DType::bf16},
                                                              {make_dtype(Code::Int, 32), DType::i32},
                                                              {make_dtype(Code::Int, 64), DType::i64}};
    const auto rows = static_cast<int64_t>(array.shape(0));
    const auto cols = static_cast<int64_t>(array.shape(1));
    const bool empty = array.size() == 0;
    require(empty || ((cols == 1 || array.stride(1) == 1) && (rows == 1 || array.stride(0) >= cols)),
            "an array's rows must be contiguous and distinct");
    for (const auto& [theirs, ours] : kTypes) {
        if (array.dtype() == theirs) return {array.data(), ours, rows, cols, rows > 1 && !empty ? array.stride(0) : 0};
    }
    fail(Status::invalid_argument, "an array has a type that moeq does not take");
}

/// The same memory, with another library and element type.
template <class Result, class Array>
Result recast(const Array& array, nb::dlpack::dtype dtype) {
    auto held = std::make_unique<Array>(array);
    const nb::capsule owner(held.get(), [](void* kept) noexcept { delete static_cast<Array*>(kept); });
    const Array& kept = *held.release();
    const std::vector<size_t> shape(kept.shape_ptr(), kept.shape_ptr() + kept.ndim());
    return Result(kept.data(), shape.size(), shape.data(), owner, kept.stride_ptr(), dtype);
}

/// A NumPy view of any CPU array. Types that NumPy lacks come as unsigned integers, with their name.
template <class... Access>
std::pair<nb::ndarray<nb::numpy, Access...>, const char*> to_numpy(
    const nb::ndarray<nb::device::cpu, Access...>& array) {
    using Result = nb::ndarray<nb::numpy, Access...>;
    if (array.dtype() == make_dtype(Code::Bfloat, 16))
        return {recast<Result>(array, nb::dtype<uint16_t>()), "bfloat16"};
    if (array.dtype() == make_dtype(Code::Float8_E4M3FN, 8)) {
        return {recast<Result>(array, nb::dtype<uint8_t>()), "float8_e4m3fn"};
    }
    if (array.dtype() == make_dtype(Code::Float8_E8M0FNU, 8)) {
        return {recast<Result>(array, nb::dtype<uint8_t>()), "float8_e8m0fnu"};
    }
    return {recast<Result>(array, array.dtype()), ""};
}

struct GpuType {
    const char* name;
    nb::dlpack::dtype theirs;
    DType ours;
};
constexpr GpuType kGpuTypes[] = {{"float32", make_dtype(Code::Float, 32), DType::f32},
                                 {"float16", make_dtype(Code::Float, 16), DType::f16},
                                 {"bfloat16", make_dtype(Code::Bfloat, 16), DType::bf16},
                                 {"int32", make_dtype(Code::Int, 32), DType::i32},
                                 {"int64", make_dtype(Code::Int, 64), DType::i64}};

/// What keeps it alive, its address, shape and strides, and the name of its type if moeq takes that.
auto describe_gpu_array(const nb::ndarray<nb::ro>& array) {
    using Array = nb::ndarray<nb::ro>;
    const nb::capsule owner(new Array(array), [](void* kept) noexcept { delete static_cast<Array*>(kept); });
    const auto* type = std::ranges::find(kGpuTypes, array.dtype(), &GpuType::theirs);
    return std::tuple(owner, reinterpret_cast<uintptr_t>(array.data()),
                      std::vector(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                      std::vector(array.stride_ptr(), array.stride_ptr() + array.ndim()),
                      type != std::end(kGpuTypes) ? type->name : "");
}

void make_gpu_matrix(GpuMatrix* self, nb::handle /*owner*/, uintptr_t address, std::string_view dtype, int64_t rows,
                     int64_t cols, int64_t stride) {
    auto* data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    new (self) GpuMatrix{{data, find_named(kGpuTypes, dtype, "type").ours, rows, cols, stride}};
}

}  // namespace

ConstMatrix to_matrix(const Input& array) { return as_matrix<ConstMatrix>(array); }

Matrix to_matrix(const Output& array) { return as_matrix<Matrix>(array); }

void bind_arrays(nb::module_& module) {
    nb::class_<GpuMatrix>(module, "GpuMatrix").def("__init__", make_gpu_matrix, nb::keep_alive<1, 2>());
    module.def("gpu_view", describe_gpu_array, nb::arg().noconvert());
    module.def("view", to_numpy<nb::ro>, nb::arg().noconvert());
    module.def("writable_view", to_numpy<>, nb::arg().noconvert());
    module.def("export_bfloat16", [](const nb::ndarray<uint16_t, nb::device::cpu>& bits) {
        return recast<nb::ndarray<nb::array_api>>(bits, make_dtype(Code::Bfloat, 16));
    });
}

}  // namespace moeq::python
