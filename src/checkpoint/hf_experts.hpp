#pragma once

#include "checkpoint/hf_matrices.hpp"

namespace moeq::hf {

/// Finds an expert's three matrices, or a bank of them, in whichever arrangement the tensors show.
class ExpertReader {
  public:
    ExpertReader(MatrixReader& matrices, const Config& config, const Keeper& keeper)
        : matrices_(matrices), config_(config), family_(*config.family), keeper_(keeper) {}

    /// The matrices and their biases. Returns what the names of their tensors start with.
    std::vector<std::string> read_routed(const std::string& block, LayerWeights& layer);
    /// Nothing if there are no tensors under `prefix`, unless it is `required`.
    std::optional<SharedExpert> read_shared(const std::string& prefix, bool required);

  private:
    struct Matrices {
        std::optional<Weights> gate;
        Weights up, down;
    };

    const MatrixNames* names_under(const std::string& prefix) const;
    const FusedNames* fused_names_under(const std::string& prefix) const;
    bool has_gate(const std::string& name) const;
    int64_t count_in(const std::string& name);

    Matrices read_apart(const std::string& prefix, const MatrixNames& names, int64_t width, auto read_one);
    Matrices read_each(const std::string& prefix, const MatrixNames& names);
    Matrices read_stacked(const std::string& prefix, const MatrixNames& names, ExpertsConfig& biases);
    Matrices read_fused(const std::string& prefix, const FusedNames& names, int64_t experts, int64_t width);
    Matrices read_saved(const std::string& prefix, ExpertsConfig& biases);
    void read_fused_biases(const std::string& prefix, const FusedNames& names, const Shape& up, ExpertsConfig& biases);
    std::span<const float> bias_of(const std::string& name, const Weights& bank, bool required);

    MatrixReader& matrices_;
    const Config& config_;
    const Family& family_;
    const Keeper& keeper_;
};

}  // namespace moeq::hf
