#include "moe/arguments.hpp"

#include "formats/scalars.hpp"
#include "moe/context.hpp"

namespace moeq {
namespace {

constexpr int64_t kMaxSlots = 1 << 16;

/// Where a matrix lies, in bytes.
struct Extent {
    int64_t begin, width, stride, end;

    explicit Extent(const ConstMatrix& m)
        : begin(reinterpret_cast<intptr_t>(m.data)),
          width(m.rows == 0 ? 0 : m.cols * size_of(m.dtype)),
          stride(width == 0 ? 0 : m.stride * size_of(m.dtype)),
          end(begin + (m.rows - 1) * stride + width) {}

    bool meets(const Extent& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

void check_layout(const char* name, const ConstMatrix& m, int64_t rows, int64_t cols) {
    require(m.rows >= 0 && m.cols >= 0, name, " has ", m.rows, " rows and ", m.cols, " columns");
    require(cols == kAny || m.cols == cols, name, " has ", m.cols, " columns, and must have ", cols);
    require(rows == kAny || m.rows == rows, name, " has ", m.rows, " rows, and must have ", rows);
    if (m.rows == 0 || m.cols == 0) return;
    require(m.data != nullptr, name, " is null");
    require(m.stride >= m.cols, name, " has a stride of ", m.stride, ", less than its ", m.cols, " columns");
    require(m.stride <= (INT64_MAX >> 4) / m.rows, name, " is too large: ", m.rows, " rows with a stride of ",
            m.stride);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    return out << "(" << shape.experts << ", " << shape.rows << ", " << shape.cols << ")";
}

void check_floats(const char* name, const ConstMatrix& matrix, int64_t rows, int64_t cols) {
    require(matrix.dtype == DType::f32 || matrix.dtype == DType::f16 || matrix.dtype == DType::bf16, name,
            " must be f32, f16 or bf16");
    check_layout(name, matrix, rows, cols);
}

void check_integers(const char* name, const ConstMatrix& matrix, int64_t rows, int64_t cols) {
    require(matrix.dtype == DType::i32 || matrix.dtype == DType::i64, name, " must be int32 or int64");
    check_layout(name, matrix, rows, cols);
}

void check_slot_count(const ConstMatrix& ids, const char* name) {
    require(ids.cols <= kMaxSlots, name, " has ", ids.cols, " slots for each token, and the limit is ", kMaxSlots);
}

void check_ids(const ConstMatrix& ids, int64_t experts, const char* name) {
    for (int64_t token = 0; token < ids.rows; ++token) {
        for (int64_t slot = 0; slot < ids.cols; ++slot) {
            const int64_t id = integer_at(ids, token, slot);
            require(id >= -1 && id < experts, name, "[", token, ", ", slot, "] is ", id, ", and must be from 0 to ",
                    experts - 1, ", or -1 for an empty slot");
        }
    }
}

void check_overlap(const char* output_name, const ConstMatrix& output, const char* input_name,
                   const ConstMatrix& input) {
    const Extent out(output);
    const Extent in(input);
    if (!out.meets(in) || input.rows == 1) return;
    const int64_t first_rows = std::max(in.begin + in.width, out.begin + out.width) - std::min(in.begin, out.begin);
    require(output.rows == input.rows && out.stride == in.stride && first_rows <= in.stride, output_name,
            " overlaps other tokens' rows of ", input_name);
}

bool overlap(const ConstMatrix& first, const ConstMatrix& second) { return Extent(first).meets(Extent(second)); }

void check_apart(const char* names, const ConstMatrix& first, const ConstMatrix& second) {
    const Extent a(first.data <= second.data ? first : second);
    const Extent b(first.data <= second.data ? second : first);
    if (!a.meets(b)) return;
    const int64_t column = (b.begin - a.begin) % a.stride;
    require(a.stride == b.stride && column >= a.width && column + b.width <= a.stride, names, " overlap each other");
}

void check_options(const Options& options) {
    require(options.precision >= Precision::automatic && options.precision <= Precision::nvfp4, "precision ",
            static_cast<int>(options.precision), " is unknown");
    require(options.kernel >= Kernel::automatic && options.kernel <= Kernel::gemm, "kernel ",
            static_cast<int>(options.kernel), " is unknown");
    if (!options.repack && options.context.state().multiplier)
        fail(Status::unsupported, "repack is off, and a GPU needs its own copy");
}

Shape checked_shape(const char* name, const Operand& operand) {
    if (const auto* packed = std::get_if<PackedWeights>(&operand)) return packed->shape();
    const auto& weights = std::get<Weights>(operand);
    try {
        weights.validate();
    } catch (const Error& error) {
        fail(error.status(), name, ": ", error.what());
    }
    return weights.shape;
}

void check_device(const Bank& bank, const Context& context) {
    if (bank.stock && context.state().multiplier)
        fail(Status::unsupported, "these weights are streamed, which only the CPU can, and not ", context.device());
    if (bank.changes_inputs() && context.state().multiplier) {
        fail(Status::unsupported, "these weights have ",
             bank.hadamard_block != 0 ? "a hadamard_block (they are rotated)" : "input_scales (a pre_quant_scale)",
             ", which ", context.device(), " cannot apply: run them on the CPU");
    }
    if (bank.widened() && context.state().multiplier) {
        fail(Status::unsupported, "these weights were widened for the CPU: pack them again for ", context.device());
    }
}

std::shared_ptr<const Bank> make_bank(const Operand& operand, const Options& options) {
    const auto* weights = std::get_if<Weights>(&operand);
    if (weights != nullptr && options.repack) return weights->pack(options.context).bank();
    auto bank = weights != nullptr ? std::make_shared<const Bank>(Bank::view(*weights, options.context.state().cpu))
                                   : std::get<PackedWeights>(operand).bank();
    check_device(*bank, options.context);
    return bank;
}

cpu::Projection make_projection(std::shared_ptr<const Bank> bank, const Options& options) {
    if (bank->resident) {
        fail(Status::invalid_argument, "the weights were packed for ", bank->resident->device().name(),
             ", and the CPU must read them");
    }
    return {std::move(bank), options.context.state().cpu.path, options};
}

}  // namespace moeq
