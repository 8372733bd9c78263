#pragma once

#include <set>

#include "checkpoint/hf_config.hpp"

namespace moeq::hf {

/// Turns safetensors tensors into Weights, whichever library quantized them. It goes by their names, types and shapes.
class MatrixReader {
  public:
    MatrixReader(const Tensors& tensors, const Config& config, const Keeper& keeper)
        : tensors_(tensors), config_(config), keeper_(keeper) {}

    /// The tensor that holds the codes of the weight `name`, under that name or a quantizer's. Null if there is none.
    const Tensor* codes_of(const std::string& name) const;
    /// The columns of a single matrix, from its codes alone.
    int64_t cols_of(const Tensor& codes) const;
    /// The weight `name`, of `cols` columns and as many rows as it has, or `rows` if that is not kAny. With `experts`
    /// of 0 it has two dimensions, and otherwise three.
    Weights read(const std::string& name, int64_t experts, int64_t rows, int64_t cols, bool transposed = false);
    /// The weights `prefix` E `suffix` for each expert E, as one bank.
    Weights read_each(const std::string& prefix, const std::string& suffix, int64_t rows, int64_t cols);
    /// Empty if the tensor is absent and not required.
    std::vector<float> floats(const std::string& name, const std::vector<int64_t>& shape, bool required);

    /// Both mark the tensor as used.
    const Tensor* find(const std::string& name);
    const Tensor& take(const std::string& name);
    /// A tensor that went unread would make the output wrong.
    void refuse_leftovers(const std::string& prefix) const;

  private:
    /// Weights, and what had to be converted for them.
    struct Parts {
        Weights weights;
        std::vector<float> expert_scales = {};
        std::vector<uint8_t> zero_points = {};
        std::vector<int32_t> group_index = {};
    };

    Parts read_parts(const std::string& name, int64_t experts, int64_t rows, int64_t cols, bool transposed);
    Weights finish(Parts parts, const Tensor& codes) const;
    void read_fp8(const std::string& name, Parts& parts);
    void read_fp4(const std::string& name, const Tensor& codes, Parts& parts);
    void read_packed_int4(const std::string& name, Parts& parts);
    void read_gptq_or_awq(const std::string& name, const Tensor& codes, Parts& parts);
    void read_group_index(const std::string& name, Parts& parts);
    const Tensor* find_scales(const std::string& name);
    std::vector<float> per_expert(const Tensor& tensor, int64_t experts) const;
    int64_t group_size(const Tensor& scales, int64_t groups, int64_t cols) const;

    const Tensors& tensors_;
    const Config& config_;
    const Keeper& keeper_;
    std::set<std::string_view> taken_;
};

}  // namespace moeq::hf
