#pragma once

#include "checkpoint/hf_config.hpp"
#include "checkpoint/ledger.hpp"

namespace moeq::hf {

/// Turns safetensors tensors into Weights, whichever library quantized them. It goes by their names, types and shapes.
class MatrixReader {
  public:
    MatrixReader(const Tensors& tensors, const Config& config, const Keeper& keeper)
        : tensors_(tensors), config_(config), keeper_(keeper) {}

    /// The tensor that holds the codes of the weight `name`, under that name or a quantizer's. Null if there is none.
    const Tensor* codes_of(const std::string& name) const;
    bool has_part_of(const std::string& name) const;
    /// The weight `name`, of `cols` columns and as many rows as it has, or `rows` if that is not kAny. With `experts`
    /// of 0 it has two dimensions, and otherwise three.
    Weights read(const std::string& name, int64_t experts, int64_t rows, int64_t cols, bool transposed = false);
    /// A matrix of any shape. All else in its module must be harmless.
    Weights read_alone(const std::string& name);
    /// The weights `prefix` E `suffix` for each expert E, as one bank.
    Weights read_each(const std::string& prefix, const std::string& suffix, int64_t experts, int64_t rows,
                      int64_t cols);
    /// A bank of a folder that moeq saved, such as "model.layers.0.mlp.experts.up". Nothing if there is none.
    std::optional<Weights> read_saved(const std::string& name);
    /// The rows of the weight `name`, which is one matrix, or a bank if it is `stacked`.
    int64_t rows_of(const std::string& name, bool stacked, bool transposed = false);
    /// Whether any tensor's name starts so.
    bool has_prefix(const std::string& start) const;
    /// Empty if the tensor is absent and not required.
    std::vector<float> floats(const std::string& name, const Sizes& shape, bool required);

    Weights float_tensor(const std::string& name, const Sizes& shape);

    /// These mark the tensor as used.
    const Tensor* find(const std::string& name);
    const Tensor& take(const std::string& name);
    const Tensor& take_codes(const std::string& name);
    void refuse_leftovers(const std::string& prefix) const;

  private:
    /// Weights, and what had to be converted for them.
    struct Parts {
        Weights weights;
        std::vector<float> expert_scales = {};
        std::vector<uint8_t> zero_points = {};
        std::vector<int32_t> group_index = {};
        std::vector<float> input_scales = {};
        std::vector<std::byte> biases = {};
        /// Of integers that are stored in a way that `weights` cannot describe.
        int odd_bits = 0;
    };

    /// A sibling of "x.weight" is "x.`suffix`".
    static std::string sibling(const std::string& name, const char* suffix);
    /// `weights` has its format, shape and block by now.
    static void attach_scales(Weights& weights, const Tensor& tensor, bool transposed);
    static std::vector<int32_t> groups_in_order(const Weights& weights);

    Parts read_parts(const std::string& name, int64_t experts, int64_t rows, int64_t cols, bool transposed);
    Weights finish(Parts parts, const Tensor& codes) const;
    bool is_rotated(const std::string& name) const;
    void read_scaled_bytes(const std::string& name, Parts& parts);
    void read_fp4(const std::string& name, const Tensor& codes, Parts& parts);
    const Tensor& take_scales(const std::string& name, const Tensor& codes);
    std::vector<float> per_expert(const Tensor& tensor, int64_t experts) const;
    bool needs_input_scales(const std::string& name, const Tensor& codes) const;
    bool is_void(const Tensor& tensor) const;

    // In hf_integers.cpp
    int64_t cols_of_integers(const std::string& name, const Tensor& codes);
    int gptq_bits(const std::string& name, const Tensor& codes);
    void read_packed(const std::string& name, const Tensor& codes, Parts& parts);
    void read_gptq_or_awq(const std::string& name, const Tensor& codes, Parts& parts);
    void read_groups(const Tensor& scales, const std::string& index_name, int bits, Parts& parts);
    void read_mlx(const std::string& name, const Tensor& codes, Parts& parts);
    void widen(Parts& parts) const;
    void decode_to_floats(Parts& parts) const;

    const Tensors& tensors_;
    const Config& config_;
    const Keeper& keeper_;
    Ledger ledger_;
};

}  // namespace moeq::hf
