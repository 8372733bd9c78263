#include "cuda/hybrid.hpp"

#include <algorithm>
#include <cmath>

#include "support/chunks.hpp"
#include "support/errors.hpp"
#include "support/stopwatch.hpp"

namespace moeq::cuda {
namespace {

constexpr int64_t kNever = INT64_MAX;
/// Larger matrices go by a copy of their own.
constexpr int64_t kMostMirrored = 1 << 18;

std::vector<const BankLayout*> layouts_of(const Tenant& tenant) {
    std::vector<const BankLayout*> layouts(tenant.layouts.size());
    std::ranges::transform(tenant.layouts, layouts.begin(), [](const BankLayout& layout) { return &layout; });
    return layouts;
}

Matrix take_like(Carver& carver, const ConstMatrix& like) {
    return {take_lines<uint8_t>(carver, like.rows * like.cols * size_of(like.dtype)), like.dtype, like.rows, like.cols};
}

/// The shortest of three.
double seconds_of(const auto& work) {
    std::chrono::duration<double> least = std::chrono::hours(1);
    for (int trial = 0; trial < 3; ++trial) {
        const Clock::time_point start = Clock::now();
        work(trial);
        least = std::min<std::chrono::duration<double>>(least, Clock::now() - start);
    }
    return least.count();
}

}  // namespace

struct HybridExperts::Chunk {
    const HybridExperts* layer;
    ConstMatrix base, x, ids, weights;
    Matrix y;
    runtime::Stream stream;
    bool in_graph;

    /// In pinned memory. `cpu_ids` has -1 for the slots that the GPU takes.
    Matrix host_x = {}, host_ids = {}, host_weights = {}, cpu_ids = {}, from_cpu = {};
    int32_t* places = nullptr;
    int32_t* counts = nullptr;
    int32_t* batch_places = nullptr;  ///< For each batch that is streamed.
    std::span<int32_t> streamed = {};
    bool cpu_has_work = false;

    /// On the GPU. A landing has `batch_places`, then a batch of experts as they are sent.
    Matrix partial = {};
    int32_t* places_on_gpu = nullptr;
    uint8_t* landings[2] = {};
    uint8_t* tiles = nullptr;

    /// Of the CPU's node in a graph.
    std::shared_ptr<void> branch = {};
};

HybridExperts::HybridExperts(Hybrid& shared, const gpu::ExpertsSource& source)
    : shared_(shared),
      tenant_(std::make_shared<Tenant>(source)),
      layer_(shared.gpu, layouts_of(*tenant_), source.config, source.options),
      on_cpu_(source.on_cpu) {
    constexpr int64_t kBatchBytes = 48 << 20;
    for (const BankLayout& layout : tenant_->layouts) sent_bytes_ += layout.sent_bytes();
    batch_ = std::clamp<int64_t>(kBatchBytes / sent_bytes_, 1, ceil_div(tenant_->experts(), 4));
    // Where an expert runs changes its bits, so it must not depend on the batch.
    stream_tokens_ = source.options.batch_invariant ? kNever : shared.stream_tokens;
    if (stream_tokens_ == 0) {
        const std::lock_guard lock(shared.using_link);
        const Shape& shape = source.up->shape;
        int64_t& known = shared.measured_stream_tokens[concat(layer_.explain(1), shape.rows, " x ", shape.cols)];
        stream_tokens_ = known = known != 0 ? known : measure_stream_tokens();
    }
    shared.budget.add(tenant_);
}

HybridExperts::~HybridExperts() = default;

/// Only once something is sent, since it takes time and locks the memory.
void HybridExperts::pin_weights() const {
    if (!tenant_->pins.empty()) return;
    for (const auto& bank : tenant_->banks) {
        for (const panels::PanelArray* array : {&bank->memory, &bank->scales.scales(), &bank->scales.zeros()}) {
            for (const std::span first : array->pieces(0))
                tenant_->pins.push_back(share_pin({first.data(), first.size() * tenant_->experts()}));
        }
    }
    pinning_failed_ = std::ranges::count(tenant_->pins, nullptr) != 0;
}

/// As [matrix][place in the batch], so that neighbouring experts travel together.
void HybridExperts::send_experts(std::span<const int32_t> experts, uint8_t* to) const {
    pin_weights();
    for (const Part& part : tenant_->parts) {
        for (size_t i = 0; i < experts.size(); ++i)
            BankLayout::send(shared_.link, part.packed, experts[i], to + i * part.layout.sent_bytes());
        shared_.link.flush();
        to += batch_ * part.layout.sent_bytes();
    }
}

/// The CPU's time for an expert grows with its tokens, and the time to send it does not.
int64_t HybridExperts::measure_stream_tokens() const {
    constexpr int64_t kFew = 2, kMany = 48;
    const int64_t hidden = tenant_->layouts[kUp].shape.cols;
    const auto expert = [&](int trial, int64_t i) {
        return static_cast<int32_t>((trial * batch_ + i) % tenant_->experts());
    };
    const runtime::Memory landing = runtime::allocate(batch_ * sent_bytes_, "measuring the link");
    const double to_send = seconds_of([&](int trial) {
        std::vector<int32_t> batch(batch_);
        for (int64_t i = 0; i < batch_; ++i) batch[i] = expert(trial, i);
        send_experts(batch, landing.get());
        runtime::wait_for(shared_.link.stream());
    });
    const auto on_cpu = [&](int64_t tokens) {
        const std::vector<float> x(tokens * hidden, 1), weights(tokens * batch_, 1);
        std::vector<float> y(x.size());
        std::vector<int32_t> ids(weights.size());
        return seconds_of([&](int trial) {
            for (int64_t slot = 0; slot < std::ssize(ids); ++slot) ids[slot] = expert(trial, slot % batch_);
            on_cpu_({x.data(), tokens, hidden}, {ids.data(), tokens, batch_}, {weights.data(), tokens, batch_},
                    {y.data(), tokens, hidden});
        });
    };
    const double few = on_cpu(kFew);
    const double per_token = std::max(on_cpu(kMany) - few, 1e-9) / (kMany - kFew);
    return kFew + static_cast<int64_t>(std::clamp((to_send - few) / per_token, 0.0, 1e9));
}

void HybridExperts::run(const ConstMatrix& base, const ConstMatrix& x, const ConstMatrix& ids,
                        const ConstMatrix& weights, const Matrix& y, const CallOptions& call) const {
    const runtime::UseDevice current(shared_.gpu.index);
    const bool in_graph = runtime::is_capturing(call.stream);
    const auto held = shared_.budget.hold(in_graph);
    if (in_graph) tenant_->captured = true;
    StageTimer timer(call);
    // Each chunk streams the experts again, so chunks are long.
    const int64_t most = chunk_tokens(x.rows, 1, 16 * x.cols + 16 * ids.cols);
    for (int64_t first = 0; first < x.rows; first += most) {
        const int64_t count = std::min(most, x.rows - first);
        const auto part = [&](const ConstMatrix& all) { return all.data != nullptr ? all.slice(first, count) : all; };
        Chunk chunk{this, part(base), part(x), part(ids), part(weights), y.slice(first, count), call.stream, in_graph};
        run_chunk(chunk, timer);
    }
    timer.finish();
}

void HybridExperts::run_chunk(Chunk& chunk, StageTimer& timer) const {
    const Tenant& tenant = *tenant_;
    const int64_t tokens = chunk.x.rows, hidden = chunk.x.cols, stride = round_up(hidden, 4);
    const auto take_rows = [&](Carver& carver) {
        return Matrix(take_lines<float>(carver, tokens * stride), tokens, hidden, stride);
    };
    const gpu::Scratch pinned = shared_.pinned.carve(chunk.stream, [&](Carver& carver) {
        chunk.host_x = take_like(carver, chunk.x);
        chunk.host_ids = take_like(carver, chunk.ids);
        chunk.host_weights = take_like(carver, chunk.weights);
        chunk.cpu_ids = take_like(carver, {nullptr, DType::i32, tokens, chunk.ids.cols});
        chunk.from_cpu = take_rows(carver);
        chunk.places = take_lines<int32_t>(carver, tenant.experts());
        chunk.counts = take_lines<int32_t>(carver, tenant.experts());
        chunk.batch_places = take_lines<int32_t>(carver, ceil_div(tenant.experts(), batch_) * tenant.experts());
        chunk.streamed = {take_lines<int32_t>(carver, tenant.experts()), 0};
    });
    const bool may_stream =
        !chunk.in_graph && tenant.resident < tenant.experts() && tokens * chunk.ids.cols >= stream_tokens_;
    const gpu::Scratch on_gpu = shared_.on_gpu.carve(chunk.stream, [&](Carver& carver) {
        chunk.partial = take_rows(carver);
        chunk.places_on_gpu = take_lines<int32_t>(carver, tenant.experts());
        if (!may_stream) return;
        for (uint8_t*& landing : chunk.landings) {
            landing = take_lines<uint8_t>(carver, 4 * round_up(tenant.experts(), 64) + batch_ * sent_bytes_);
        }
        chunk.tiles = take_lines<uint8_t>(carver, batch_ * tenant.place_bytes);
    });

    // A long x comes over only if the CPU turns out to need it, which a graph cannot know.
    const bool has_x = tokens * hidden <= kMostMirrored || chunk.in_graph;
    mirror(chunk, has_x);
    const runtime::Event mirrored = runtime::make_event();
    runtime::record(mirrored, chunk.stream);
    const ConstMatrix no_slots(nullptr, DType::i32, tokens, 0);
    layer_.run(tenant.at(tenant.memory.get(), chunk.places_on_gpu), chunk.base, chunk.x,
               tenant.resident != 0 ? chunk.ids : no_slots, chunk.weights, chunk.partial, chunk.stream, timer);
    if (chunk.in_graph) {
        record_others(chunk, mirrored);
    } else {
        runtime::wait_for(mirrored);
        run_others(chunk, has_x, timer);
    }

    // The GPU reads the CPU's sums where they are.
    const int64_t slots = chunk.in_graph || chunk.cpu_has_work ? 1 : 0;
    const Stages last(shared_.gpu, {nullptr, DType::i32, tokens, slots}, 1, nullptr, chunk.stream);
    last.run_combine({static_cast<float*>(chunk.from_cpu.data), stride, 0, 1, nullptr, {}}, {}, chunk.partial, chunk.y);
    timer.lap(&StageTimes::combine);
}

void HybridExperts::mirror(const Chunk& chunk, bool with_x) const {
    MirrorJob job{{chunk.ids, chunk.weights, with_x ? chunk.x : ConstMatrix()},
                  {chunk.host_ids.data, chunk.host_weights.data, chunk.host_x.data},
                  reinterpret_cast<const int32_t*>(tenant_->places_on_gpu.get()),
                  {chunk.places, chunk.places_on_gpu},
                  static_cast<int>(tenant_->experts())};
    int64_t most = 1;
    for (size_t i = 0; i < std::size(job.from); ++i) {
        ConstMatrix& from = job.from[i];
        if (from.rows * from.cols > kMostMirrored) {
            copy_matrix({job.to[i], from.dtype, from.rows, from.cols}, from, chunk.stream);
            from = {};
        }
        most = std::max(most, from.rows * from.cols);
    }
    shared_.gpu.launch(mirror_kernel(), job, ceil_div(most, 256), 256, 0, chunk.stream);
}

/// The experts that are not resident, once the ids have come.
void HybridExperts::run_others(Chunk& chunk, bool has_x, StageTimer& timer) const {
    divide(chunk);
    const bool needs_x = chunk.cpu_has_work && !has_x;
    if (!chunk.streamed.empty() || needs_x) {
        const runtime::Event x_has_come = runtime::make_event();
        std::unique_lock lock(shared_.using_link);
        if (needs_x) copy_matrix(chunk.host_x, chunk.x, shared_.link.stream());
        runtime::record(x_has_come, shared_.link.stream());
        stream_experts(chunk, timer);
        lock.unlock();
        if (needs_x) runtime::wait_for(x_has_come);
    }
    if (chunk.cpu_has_work) on_cpu_(chunk.host_x, chunk.cpu_ids, chunk.host_weights, chunk.from_cpu);
}

/// The same, as a branch of the graph that the chunk's stream is recording.
void HybridExperts::record_others(const Chunk& chunk, const runtime::Event& mirrored) const {
    const auto run_on_cpu = [](void* recorded) {
        Chunk own = *static_cast<const Chunk*>(recorded);
        try {
            own.layer->divide(own);
            own.layer->on_cpu_(own.host_x, own.cpu_ids, own.host_weights, own.from_cpu);
        } catch (const std::exception&) {
            // There is no caller to tell.
            std::fill_n(static_cast<float*>(own.from_cpu.data), own.from_cpu.rows * own.from_cpu.stride, NAN);
        }
    };
    const std::lock_guard lock(recording_);
    if (!freed_first_) freed_first_ = runtime::allocate(1, "a graph");
    Chunk& recorded = recorded_.emplace_back(chunk);
    recorded.branch = runtime::make_stream();
    const runtime::Event done = runtime::make_event();
    runtime::order_after(mirrored, recorded.branch.get());
    runtime::call_on_host(run_on_cpu, &recorded, recorded.branch.get());
    runtime::record(done, recorded.branch.get());
    runtime::order_after(done, chunk.stream);
}

void HybridExperts::divide(Chunk& chunk) const {
    Tenant& tenant = *tenant_;
    const std::span cpu_ids(static_cast<int32_t*>(chunk.cpu_ids.data), chunk.ids.rows * chunk.ids.cols);
    std::fill_n(chunk.counts, tenant.experts(), 0);
    for (size_t slot = 0; slot < cpu_ids.size(); ++slot) {
        const void* ids = chunk.host_ids.data;
        const int64_t id = chunk.ids.dtype == DType::i32 ? static_cast<const int32_t*>(ids)[slot]
                                                         : static_cast<const int64_t*>(ids)[slot];
        const bool known = id >= 0 && id < tenant.experts();
        if (!known && id != -1) *shared_.gpu.bad_id_flag() = 1;
        cpu_ids[slot] = known ? static_cast<int32_t>(id) : -1;
        if (known) ++chunk.counts[id];
    }
    const int64_t least_streamed = chunk.in_graph ? kNever : stream_tokens_;
    size_t streamed = 0;
    for (int32_t e = 0; e < tenant.experts(); ++e) {
        if (chunk.counts[e] != 0) tenant.counts[e].fetch_add(chunk.counts[e], std::memory_order_relaxed);
        if (chunk.places[e] < 0 && chunk.counts[e] >= least_streamed) chunk.streamed.data()[streamed++] = e;
    }
    chunk.streamed = {chunk.streamed.data(), streamed};
    for (int32_t& id : cpu_ids) {
        if (id >= 0 && (chunk.places[id] >= 0 || chunk.counts[id] >= least_streamed)) id = -1;
        chunk.cpu_has_work |= id >= 0;
    }
}

/// One batch travels while the GPU works on the one before. The CPU waits for neither.
void HybridExperts::stream_experts(Chunk& chunk, StageTimer& timer) const {
    const Tenant& tenant = *tenant_;
    const runtime::Stream link = shared_.link.stream();
    const int64_t places_bytes = 4 * round_up(tenant.experts(), 64);
    for (int64_t first = 0, turn = 0; first < std::ssize(chunk.streamed); first += batch_, turn ^= 1) {
        const std::span batch = chunk.streamed.subspan(first, std::min(batch_, std::ssize(chunk.streamed) - first));
        uint8_t* landing = chunk.landings[turn];
        int32_t* places = chunk.batch_places + first / batch_ * tenant.experts();
        std::fill_n(places, tenant.experts(), -1);
        for (size_t i = 0; i < batch.size(); ++i) places[batch[i]] = static_cast<int32_t>(i);
        runtime::order_after(shared_.consumed[turn], link);
        runtime::copy(landing, places, 4 * tenant.experts(), link);
        send_experts(batch, landing + places_bytes);
        runtime::record(shared_.landed, link);

        runtime::order_after(shared_.landed, chunk.stream);
        const uint8_t* from = landing + places_bytes;
        for (const Part& part : tenant.parts) {
            part.layout.retile(shared_.gpu, from, part.layout.sent_bytes(), chunk.tiles + part.offset,
                               tenant.place_bytes, std::ssize(batch), chunk.stream);
            from += batch_ * part.layout.sent_bytes();
        }
        layer_.run(tenant.at(chunk.tiles, landing), chunk.partial, chunk.x, chunk.ids, chunk.weights, chunk.partial,
                   chunk.stream, timer);
        runtime::record(shared_.consumed[turn], chunk.stream);
    }
}

std::string HybridExperts::explain(int64_t tokens) const {
    const char* source = pinning_failed_ ? ", from memory that cannot be pinned" : "";
    return concat(
        layer_.explain(tokens), "\noutside the budget: ", tokens >= stream_tokens_ ? "streamed" : "on the CPU",
        stream_tokens_ == kNever ? "" : concat(" (streamed from ", stream_tokens_, " tokens on", source, ")"));
}

}  // namespace moeq::cuda
