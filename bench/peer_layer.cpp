// `moeq bench --paced` on a ggml library: reads a token count from each line of input, and answers with a line of JSON.
//
//   peer_layer FORMAT HIDDEN INTERMEDIATE EXPERTS TOP_K THREADS SKEW SECONDS DOWN_FORMAT plain|repack
//
// With 0 experts it times dense matrices of INTERMEDIATE rows. compare.py compiles it against a peer that is already
// built; PEER_IK selects ik_llama.cpp's interface and its fused operators. `error` is the first token's relative L2
// error against float64, which shows that the peer did the same work.

#include <strings.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <iostream>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml.h"
#ifdef PEER_IK
extern "C" void iqk_repack_tensor(ggml_tensor*);
#else
#include "ggml-cpu.h"
#endif

namespace {

constexpr int kUnavailable = 3;  // the exit status when the peer lacks the format or the mode
std::mt19937_64 rng(1);

struct Setup {
    ggml_type type, down_type;
    int hidden, intermediate, experts, top_k;
    bool repack;
    double skew, seconds;
};

ggml_context* new_context() { return ggml_init({1 << 22, nullptr, true}); }

std::vector<float> gaussian(size_t count, float sigma) {
    std::normal_distribution<float> normal(0, sigma);
    std::vector<float> values(count);
    for (float& value : values) value = normal(rng);
    return values;
}

ggml_type find_type(const char* name) {
    for (int type = 0; type < GGML_TYPE_COUNT; ++type) {
        const char* known = ggml_type_name(static_cast<ggml_type>(type));
        if (known != nullptr && strcasecmp(known, name) == 0) return static_cast<ggml_type>(type);
    }
    std::exit(kUnavailable);
}

ggml_backend_buffer_type_t weight_buffer_type([[maybe_unused]] bool repack) {
#ifndef PEER_IK
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    const auto extra_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
    for (auto* type = extra_types(ggml_backend_reg_dev_get(cpu, 0)); repack && *type != nullptr; ++type) {
        if (std::strcmp(ggml_backend_buft_name(*type), "CPU_REPACK") == 0) return *type;
    }
#endif
    return ggml_backend_cpu_buffer_type();
}

/// Matrices whose rows repeat a few quantized ones, since some quantizers are slow.
class Bank {
  public:
    Bank(const Setup& setup, ggml_type type, int rows, int cols)
        : values_(gaussian(size_t{kDistinctRows} * cols, 0.02F)) {
        const size_t row_bytes = ggml_row_size(type, cols);
        const std::vector<float> importance(cols, 1);
        std::vector<char> distinct(kDistinctRows * row_bytes);
#ifdef PEER_IK
        ggml_quantize_chunk(type, values_.data(), distinct.data(), 0, kDistinctRows, cols, importance.data(), nullptr);
        const auto to_float = ggml_internal_get_type_traits(type).to_float;
#else
        ggml_quantize_chunk(type, values_.data(), distinct.data(), 0, kDistinctRows, cols, importance.data());
        const auto to_float = ggml_get_type_traits(type)->to_float;
#endif
        if (to_float != nullptr) to_float(distinct.data(), values_.data(), std::ssize(values_));

        ggml_context* context = new_context();
        tensor = ggml_new_tensor_3d(context, type, cols, rows, std::max(setup.experts, 1));
        ggml_backend_alloc_ctx_tensors_from_buft(context, weight_buffer_type(setup.repack));
#ifndef PEER_IK
        if (setup.repack && tensor->extra == nullptr) std::exit(kUnavailable);
#endif
        static std::vector<char> bytes;
        bytes.resize(ggml_nbytes(tensor));
        for (size_t at = 0; at < bytes.size(); at += distinct.size()) {
            std::memcpy(&bytes[at], distinct.data(), std::min(distinct.size(), bytes.size() - at));
        }
        ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
#ifdef PEER_IK
        if (setup.repack) iqk_repack_tensor(tensor);
        if (setup.repack && tensor->type == type) std::exit(kUnavailable);
#endif
    }

    std::vector<double> times(int expert, const std::vector<double>& x) const {
        std::vector<double> y(tensor->ne[1]);
        for (size_t row = 0; row < y.size(); ++row) {
            const float* weights = &values_[(expert * y.size() + row) % kDistinctRows * x.size()];
            y[row] = std::inner_product(x.begin(), x.end(), weights, 0.0);
        }
        return y;
    }

    ggml_tensor* tensor;

  private:
    static constexpr int kDistinctRows = 61;
    std::vector<float> values_;
};

/// A graph for some number of tokens: a dense product if there is one bank, else gate, up and down.
class Graph {
  public:
    Graph(const Setup& setup, std::vector<const Bank*> banks, int tokens, ggml_backend_t backend)
        : setup_(setup), banks_(std::move(banks)) {
        const bool dense = banks_.size() == 1;
        x_ = dense ? ggml_new_tensor_2d(context_, GGML_TYPE_F32, setup.hidden, tokens)
                   : ggml_new_tensor_3d(context_, GGML_TYPE_F32, setup.hidden, 1, tokens);
        ids_ = ggml_new_tensor_2d(context_, GGML_TYPE_I32, setup.top_k, tokens);
        ggml_tensor* weights = ggml_new_tensor_3d(context_, GGML_TYPE_F32, 1, setup.top_k, tokens);
        y_ = dense ? ggml_mul_mat(context_, banks_[0]->tensor, x_) : experts(weights);
        ggml_build_forward_expand(graph_, y_);
        buffer_ = ggml_backend_alloc_ctx_tensors(context_, backend);
        std::memcpy(x_->data, gaussian(ggml_nelements(x_), 1).data(), ggml_nbytes(x_));
        std::fill_n(static_cast<float*>(weights->data), ggml_nelements(weights), 1.0F / setup.top_k);
    }
    Graph(const Graph&) = delete;
    ~Graph() {
        ggml_backend_buffer_free(buffer_);
        ggml_free(context_);
    }

    /// Points a dense product at another matrix.
    void use(const Bank& bank) {
        banks_[0] = &bank;
        y_->src[0] = bank.tensor;
    }

    double time(ggml_backend_t backend) {
        route();
        const auto start = std::chrono::steady_clock::now();
        ggml_backend_graph_compute(backend, graph_);
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }

    /// As in `moeq bench`: distinct experts for each token, by a Zipf law over a new order of popularity.
    void route() {
        if (setup_.experts == 0) return;
        std::vector<double> popularity(setup_.experts);
        for (int rank = 0; rank < setup_.experts; ++rank) popularity[rank] = std::pow(rank + 1, -setup_.skew);
        std::shuffle(popularity.begin(), popularity.end(), rng);
        std::discrete_distribution<int> draw(popularity.begin(), popularity.end());
        int* ids = static_cast<int*>(ids_->data);
        for (int slot = 0; slot < ggml_nelements(ids_);) {
            ids[slot] = draw(rng);
            if (std::count(ids + slot - slot % setup_.top_k, ids + slot, ids[slot]) == 0) ++slot;
        }
    }

    double first_token_error() const {
        const auto* x = static_cast<const float*>(x_->data);
        const std::vector<double> want = reference({x, x + setup_.hidden});
        double error = 0;
        for (size_t i = 0; i < want.size(); ++i) error += std::pow(static_cast<float*>(y_->data)[i] - want[i], 2);
        return std::sqrt(error / std::inner_product(want.begin(), want.end(), want.begin(), 0.0));
    }

  private:
    ggml_tensor* experts(ggml_tensor* weights) {
        ggml_context* c = context_;
        ggml_tensor *gate = banks_[0]->tensor, *up = banks_[1]->tensor, *down = banks_[2]->tensor;
#ifdef PEER_IK
        ggml_tensor* h = ggml_moe_up_gate(c, up, gate, x_, ids_, GGML_UNARY_OP_SILU);
        return ggml_mul_multi_add(c, ggml_mul_mat_id(c, down, h, ids_), weights);
#else
        ggml_tensor* h = ggml_swiglu_split(c, ggml_mul_mat_id(c, gate, x_, ids_), ggml_mul_mat_id(c, up, x_, ids_));
        ggml_tensor* slots = ggml_mul(c, ggml_mul_mat_id(c, down, h, ids_), weights);
        ggml_tensor* sum = nullptr;
        for (int k = 0; k < setup_.top_k; ++k) {
            ggml_tensor* slot = ggml_view_2d(c, slots, slots->ne[0], slots->ne[2], slots->nb[2], k * slots->nb[1]);
            sum = k == 0 ? slot : ggml_add(c, sum, slot);
        }
        return sum;
#endif
    }

    std::vector<double> reference(const std::vector<double>& x) const {
        if (banks_.size() == 1) return banks_[0]->times(0, x);
        std::vector<double> y(x.size());
        for (int k = 0; k < setup_.top_k; ++k) {
            const int expert = static_cast<const int*>(ids_->data)[k];
            const std::vector<double> gate = banks_[0]->times(expert, x);
            std::vector<double> h = banks_[1]->times(expert, x);
            for (size_t i = 0; i < h.size(); ++i) h[i] *= gate[i] / (1 + std::exp(-gate[i])) / setup_.top_k;
            std::transform(y.begin(), y.end(), banks_[2]->times(expert, h).begin(), y.begin(), std::plus());
        }
        return y;
    }

    const Setup& setup_;
    std::vector<const Bank*> banks_;
    ggml_context* context_ = new_context();
    ggml_tensor *x_, *ids_, *y_;
    ggml_backend_buffer_t buffer_;
    ggml_cgraph* graph_ = ggml_new_graph(context_);
};

void serve(const Setup& setup, const std::vector<Bank>& banks, ggml_backend_t backend) {
    const bool dense = setup.experts == 0;
    std::map<int, Graph> graphs;
    size_t turn = 0;
    for (int tokens = 0; std::cin >> tokens;) {
        const auto used = dense ? std::vector{&banks[0]} : std::vector{&banks[0], &banks[1], &banks[2]};
        const auto [entry, is_new] = graphs.try_emplace(tokens, setup, used, tokens, backend);
        Graph& graph = entry->second;
        if (is_new) graph.time(backend);
        std::vector<double> seconds;
        for (double spent = 0; seconds.empty() || spent < setup.seconds; spent += seconds.back()) {
            if (dense) graph.use(banks[++turn % banks.size()]);
            seconds.push_back(graph.time(backend));
        }
        std::sort(seconds.begin(), seconds.end());
        std::cout << "{\"ms\": " << 1e3 * seconds[seconds.size() / 2] << ", \"error\": " << graph.first_token_error()
                  << "}\n"
                  << std::flush;
    }
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 11) return 2;
    const auto integer = [&](int index) { return std::stoi(argv[index]); };
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, integer(6));
    new_context();  // fills ggml's type tables
    const Setup setup{find_type(argv[1]),
                      find_type(argv[9]),
                      integer(2),
                      integer(3),
                      integer(4),
                      integer(5),
                      std::strcmp(argv[10], "repack") == 0,
                      std::stod(argv[7]),
                      std::stod(argv[8])};

    // Dense matrices take turns, a gibibyte of them, so that each comes from DRAM.
    const size_t matrix_bytes = ggml_row_size(setup.type, setup.hidden) * setup.intermediate;
    const size_t copies = setup.experts == 0 ? (size_t{1} << 30) / matrix_bytes + 1 : 2;
    std::vector<Bank> banks;
    while (banks.size() < copies) banks.emplace_back(setup, setup.type, setup.intermediate, setup.hidden);
    if (setup.experts != 0) banks.emplace_back(setup, setup.down_type, setup.hidden, setup.intermediate);
    serve(setup, banks, backend);
}
