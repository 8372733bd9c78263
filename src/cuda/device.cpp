// The CUDA back end, as the operators see it.

#include "cuda/hybrid.hpp"
#include "cuda/linear.hpp"
#include "cuda/self_test.hpp"
#include "support/chunks.hpp"
#include "support/errors.hpp"

namespace moeq::cuda {
namespace {

using Residents = std::vector<std::shared_ptr<const Resident>>;

/// A layer with all its experts on the GPU.
class ResidentExperts final : public gpu::Experts {
  public:
    /// The banks are by Role.
    ResidentExperts(Gpu& gpu, Residents banks, const gpu::ExpertsSource& source)
        : gpu_(gpu), banks_(std::move(banks)), layer_(gpu, layouts(), source.config, source.options) {
        for (size_t role = 0; role < banks_.size(); ++role) where_.views[role] = banks_[role]->view();
    }

    void run(const ConstMatrix& base, const ConstMatrix& x, const ConstMatrix& ids, const ConstMatrix& weights,
             const Matrix& y, const CallOptions& call) const override {
        const runtime::UseDevice current(gpu_.index);
        StageTimer timer(call);
        layer_.run(where_, base, x, ids, weights, y, call.stream, timer);
        timer.finish();
    }
    std::string explain(int64_t tokens) const override { return layer_.explain(tokens); }

  private:
    std::vector<const BankLayout*> layouts() const {
        std::vector<const BankLayout*> all(banks_.size());
        for (size_t role = 0; role < all.size(); ++role) all[role] = &banks_[role]->layout();
        return all;
    }

    Gpu& gpu_;
    Residents banks_;
    ExpertLayer layer_;
    Whereabouts where_ = {};
};

class Device final : public gpu::Device, public std::enable_shared_from_this<Device> {
  public:
    Device(int index, const ContextOptions& options, const Workers& host, const Probe& probe)
        : name_(concat("cuda:", index)), host_{host.team, host.executor, host.steady}, gpu_(index, probe) {
        keep_working_features(gpu_, host_);
        if (options.vram_budget) hybrid_.emplace(gpu_, host_, options);
    }

    const std::string& name() const override { return name_; }
    const std::string& model() const override { return gpu_.properties.name; }
    int64_t scratch_bytes() const override {
        return gpu_.scratch.bytes() + routing_.bytes() +
               (hybrid_ ? hybrid_->on_gpu.bytes() + hybrid_->pinned.bytes() : 0);
    }
    bool take_bad_id_flag() override { return std::atomic_ref(*gpu_.bad_id_flag()).exchange(0) != 0; }
    gpu::Placement* placement() override { return hybrid_ ? &hybrid_->budget : nullptr; }

    bool holds(const char* name, const ConstMatrix& matrix) const override {
        const int owner = runtime::device_of(matrix.data);
        require(owner < 0 || owner == gpu_.index, name, " is on cuda:", owner, ", and the operator on ", name_);
        require(owner < 0 || reinterpret_cast<uintptr_t>(matrix.data) % size_of(matrix.dtype) == 0, name,
                " is not aligned to its elements");
        return owner >= 0;
    }
    std::shared_ptr<void> borrow(size_t bytes, void* stream) const override {
        const runtime::UseDevice current(gpu_.index);
        return runtime::allocate_on(stream, bytes);
    }
    std::shared_ptr<void> upload(std::span<const std::byte> bytes) const override {
        const runtime::UseDevice current(gpu_.index);
        return cuda::upload(bytes);
    }
    void copy(const Matrix& to, const ConstMatrix& from, void* stream) const override {
        const runtime::UseDevice current(gpu_.index);
        copy_matrix(to, from, stream);
    }
    void wait(void* stream) const override {
        const runtime::UseDevice current(gpu_.index);
        if (runtime::is_capturing(stream)) {
            fail(Status::unsupported, "a call with host memory or stage times waits, so a graph cannot capture it");
        }
        runtime::wait_for(stream);
    }
    std::shared_ptr<void> make_stream() const override {
        const runtime::UseDevice current(gpu_.index);
        return runtime::make_stream();
    }
    std::function<void()> capture(void* stream, const std::function<void()>& work) const override {
        const runtime::UseDevice current(gpu_.index);
        return runtime::capture(stream, work);
    }
    gpu::Scratch routing_scratch(size_t bytes, void* stream) override {
        const runtime::UseDevice current(gpu_.index);
        return routing_.lease(bytes, stream);
    }

    std::shared_ptr<const gpu::Resident> make_resident(const Bank& packed) override {
        const runtime::UseDevice current(gpu_.index);
        return resident(packed);
    }
    std::unique_ptr<const gpu::Experts> make_experts(const gpu::ExpertsSource& source) override {
        const runtime::UseDevice current(gpu_.index);
        if (hybrid_ && source.on_cpu) return std::make_unique<HybridExperts>(*hybrid_, source);
        Residents banks{resident(*source.down), resident(*source.up)};
        if (source.gate) banks.push_back(resident(*source.gate));
        return std::make_unique<ResidentExperts>(gpu_, std::move(banks), source);
    }
    std::unique_ptr<const gpu::Linear> make_linear(std::span<const std::shared_ptr<const Bank>> banks,
                                                   const Options& options) override {
        const runtime::UseDevice current(gpu_.index);
        Residents residents;
        for (const auto& bank : banks) residents.push_back(resident(*bank));
        return std::make_unique<Linear>(gpu_, std::move(residents), Choices::of(options));
    }

    void route(const RouterConfig& config, const float* bias, const ConstMatrix& logits, const Matrix& ids,
               bool ids_are_given, const Matrix& weights, const CallOptions& call) override {
        const runtime::UseDevice current(gpu_.index);
        StageTimer timer(call);
        const int64_t key_bytes = 4 * (logits.cols + config.groups);
        const int64_t most = chunk_tokens(logits.rows, 1, 16 * key_bytes);
        const gpu::Scratch keys = gpu_.scratch.lease(most * key_bytes, call.stream);
        for (int64_t first = 0; first < logits.rows; first += most) {
            const int64_t count = std::min(most, logits.rows - first);
            const RouteJob job{.logits = logits.slice(first, count),
                               .ids = ids.slice(first, count),
                               .weights = weights.slice(first, count),
                               .ids_are_given = ids_are_given,
                               .top_k = config.top_k,
                               .scoring = config.scoring,
                               .normalize = config.normalize,
                               .bias = bias,
                               .groups = config.groups,
                               .top_groups = config.top_groups,
                               .group_scoring = config.group_scoring,
                               .scale = config.scale,
                               .keys = reinterpret_cast<float*>(keys.data),
                               .bad_id = gpu_.bad_id_flag()};
            gpu_.launch(route_kernel(), job, ceil_div(count, kRouteWarps), kRouteWarps * kWarpLanes, kRouteSharedBytes,
                        call.stream);
        }
        timer.lap(&StageTimes::route);
        timer.finish();
    }
    void prepare_routing(const gpu::RoutingTables& tables, const Matrix& logits, const ConstMatrix& token_ids,
                         const Matrix& ids, void* stream) override {
        const runtime::UseDevice current(gpu_.index);
        gpu_.launch(
            prepare_routing_kernel(),
            {logits, tables.logit_bias, tables.token_experts, tables.vocabulary, token_ids, ids, gpu_.bad_id_flag()},
            logits.rows, 128, 0, stream);
    }
    void map_ids(const ConstMatrix& table, const ConstMatrix& ids, const Matrix& mapped, void* stream) override {
        const runtime::UseDevice current(gpu_.index);
        gpu_.launch(map_ids_kernel(), {table, ids, mapped, gpu_.bad_id_flag()}, ceil_div(ids.rows * ids.cols, 128), 128,
                    0, stream);
    }
    void route_to_shared(int32_t* ids, float* weights, int64_t tokens, bool gated, void* stream) override {
        const runtime::UseDevice current(gpu_.index);
        gpu_.launch(shared_routing_kernel(), {ids, weights, static_cast<int>(tokens), gated}, ceil_div(tokens, 128),
                    128, 0, stream);
    }
    void quantize(const ConstMatrix& x, Precision precision, QuantizedActivations& out) override {
        const runtime::UseDevice current(gpu_.index);
        const std::span<std::byte> arrays[] = {
            std::as_writable_bytes(std::span(out.codes)), std::as_writable_bytes(std::span(out.scales)),
            std::as_writable_bytes(std::span(out.sums)), std::as_writable_bytes(std::span(out.row_scales)),
            std::as_writable_bytes(std::span(out.values))};
        runtime::Memory memory[std::size(arrays)];
        for (size_t i = 0; i < std::size(arrays); ++i) memory[i] = runtime::allocate(arrays[i].size(), "activations");
        const auto floats = [&](int i) { return reinterpret_cast<float*>(memory[i].get()); };
        gpu_.launch(quantize_kernel(),
                    {x, precision, memory[0].get(), memory[1].get(), floats(2), floats(3), floats(4)}, x.rows, 128,
                    kSmallSharedBytes, nullptr);
        for (size_t i = 0; i < std::size(arrays); ++i) {
            if (!arrays[i].empty()) runtime::copy(arrays[i].data(), memory[i].get(), arrays[i].size(), nullptr);
        }
        runtime::wait_for(runtime::Stream{});
    }

  private:
    /// The bank's own copy if it has one, and otherwise a new one.
    std::shared_ptr<const Resident> resident(const Bank& bank) {
        if (bank.resident) {
            const std::string& owner = bank.resident->device().name();
            require(owner == name_, "the weights were packed for ", owner, ", and the operator is on ", name_);
            return std::static_pointer_cast<const Resident>(bank.resident);
        }
        const std::lock_guard lock(loading_);
        Uploader& uploader = uploader_ ? *uploader_ : uploader_.emplace(host_);
        return std::make_shared<const Resident>(shared_from_this(), gpu_, uploader, bank);
    }

    std::string name_;
    Workers host_;
    Gpu gpu_;
    StreamScratch routing_;
    std::optional<Hybrid> hybrid_;
    std::mutex loading_;
    std::optional<Uploader> uploader_;
};

}  // namespace
}  // namespace moeq::cuda

namespace moeq::gpu {

bool cuda_is_built() { return true; }

int cuda_device_count() {
    std::string why;
    return cuda::runtime::device_count(why);
}

std::shared_ptr<Device> open_cuda(int index, const ContextOptions& options, const Workers& host, const Probe& probe) {
    std::string why;
    const int count = cuda::runtime::device_count(why);
    if (count == 0) fail(Status::unsupported, "device ", quote(options.device), " cannot be used: ", why);
    require(index < count, "device ", quote(options.device), " is not among this machine's ", count);
    const cuda::runtime::UseDevice current(index);
    return std::make_shared<cuda::Device>(index, options, host, probe);
}

}  // namespace moeq::gpu
