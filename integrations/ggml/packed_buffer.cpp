#include "packed_buffer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "claims.hpp"
#include "host/layout.hpp"
#include "messages.hpp"
#include "moeq/error.hpp"
#include "placement.hpp"
#include "reservation.hpp"
#include "settings.hpp"
#include "source_pages.hpp"
#include "streaming.hpp"
#include "tensors.hpp"

namespace moeq::plugin {
namespace {

using Bytes = std::span<std::byte>;

constexpr size_t kAlignment = 64;

/// Its bytes are the experts in order, each with its parts in order.
class PackedTensor {
  public:
    PackedTensor(const Tensor& tensor, const void* source, bool release_source, bool widen)
        : tensor_(tensor), place_(static_cast<std::byte*>(tensor.data), ggml::nbytes(&tensor)), widen_(widen) {
        pack(source, release_source);
    }
    PackedTensor(const Tensor& tensor, std::vector<PackedWeights> streamed)
        : tensor_(tensor),
          place_(static_cast<std::byte*>(tensor.data), ggml::nbytes(&tensor)),
          parts_(std::move(streamed)) {
        count(1);
    }
    PackedTensor(const PackedTensor&) = delete;
    PackedTensor& operator=(const PackedTensor&) = delete;
    ~PackedTensor() { count(-1); }

    Bytes place() const { return place_; }

    const std::vector<PackedWeights>& parts() {
        if (!edited_.empty()) pack(edited_.data(), false);
        edited_ = std::vector<std::byte>();
        return parts_;
    }

    /// The original bytes that belong at `wanted`, to be changed. They are packed again when they are next used.
    std::byte* edit(Bytes wanted) {
        if (edited_.empty()) {
            std::vector<std::byte> whole(place_.size());
            read(place_, whole.data());
            edited_ = std::move(whole);
        }
        return &edited_[wanted.data() - place_.data()];
    }

    /// Writes the original bytes that belong at `wanted`, which lies in `place`.
    void read(Bytes wanted, std::byte* out) const {
        if (!edited_.empty()) return void(std::memcpy(out, &edited_[wanted.data() - place_.data()], wanted.size()));
        const size_t matrix_bytes = place_.size() / parts_[0].shape().experts / parts_.size();
        std::vector<std::byte> whole;
        for (size_t at = wanted.data() - place_.data(), end = at + wanted.size(); at < end;) {
            const size_t matrix = at / matrix_bytes;
            const size_t size = std::min(end, (matrix + 1) * matrix_bytes) - at;
            if (size != matrix_bytes) whole.resize(matrix_bytes);
            parts_[matrix % parts_.size()].unpack(static_cast<int64_t>(matrix / parts_.size()),
                                                  size == matrix_bytes ? Bytes(out, size) : Bytes(whole));
            if (size != matrix_bytes) std::memcpy(out, &whole[at % matrix_bytes], size);
            at += size;
            out += size;
        }
    }

    /// False once its addresses have gone back to the system.
    bool has_place = true;

  private:
    void pack(const void* source, bool release_source) {
        PackOptions options{.widen = widen_};
        if (release_source) options.consumed = release_pages;
        const Context& context = packing_context();
        const OnHostCpus confined;
        std::vector<PackedWeights> parts;
        for (const Weights& part : weights_in(tensor_, source)) parts.push_back(part.pack(context, options));
        // Also the pages that two of the pieces shared.
        if (release_source) release_pages({static_cast<const std::byte*>(source), place_.size()});
        if (!parts_.empty()) count(-1);
        parts_ = std::move(parts);
        count(1);
    }

    void count(int sign) const {
        PackedTotals& totals = packed_totals();
        if (parts_[0].streams()) return void(totals.streamed_tensors += sign);
        (parts_[0].shape().experts > 1 ? totals.expert_tensors : totals.dense_tensors) += sign;
        if (parts_[0].widened()) totals.widened_tensors += sign;
        for (const PackedWeights& part : parts_) totals.bytes += sign * part.bytes();
    }

    Tensor tensor_;
    Bytes place_;
    bool widen_ = false;
    std::vector<PackedWeights> parts_;
    std::vector<std::byte> edited_;
};

Bytes overlap(Bytes a, Bytes b) {
    std::byte* begin = std::max(a.data(), b.data());
    return {begin, std::max(begin, std::min(a.data() + a.size(), b.data() + b.size()))};
}

std::atomic<int> live_buffers = 0;

class Buffer {
  public:
    explicit Buffer(size_t size)
        : memory_(size),
          cache_(has_claimed_experts() && should_stream(size) ? shared_cache() : nullptr),
          widens_(Settings::get().widen.value_or(has_room_to_widen(static_cast<int64_t>(size)))),
          progress_(static_cast<int64_t>(size)) {
        ++live_buffers;
    }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() {
        --live_buffers;
        ++packed_totals().changes;
    }

    static Buffer& of(ggml::Buffer* buffer) { return *static_cast<Buffer*>(member_of(buffer, Member::buffer_context)); }
    Bytes memory() const { return memory_.all(); }

    /// Weights that come whole never take memory in ggml's layout, and then not its addresses either.
    void write(const Tensor& tensor, Bytes range, const std::byte* source, bool are_weights) {
        const std::scoped_lock lock(mutex_);
        make_plain(range);
        if (are_weights && range.size() == ggml::nbytes(&tensor) && is_usable_as_weights(tensor) &&
            (tensor.ne[2] > 1 || ggml::is_quantized(tensor.type)) && has_place_for(range)) {
            PackedTensor& packed = take_whole(tensor, range, source);
            memory_.give_back(range);
            packed.has_place = false;
        } else {
            change(range, [&](Bytes part, std::byte* to) {
                std::memcpy(to, source + (part.data() - range.data()), part.size());
            });
        }
        if (are_weights) progress_.add(static_cast<int64_t>((range.size() + kAlignment - 1) / kAlignment * kAlignment));
    }

    void fill(Bytes range, uint8_t value) {
        const std::scoped_lock lock(mutex_);
        make_plain(range);
        change(range, [&](Bytes part, std::byte* to) { std::memset(to, value, part.size()); });
    }

    void read(Bytes range, std::byte* out) {
        const std::scoped_lock lock(mutex_);
        for_each_part(range, [&](Bytes part, const PackedTensor* packed) {
            std::byte* to = out + (part.data() - range.data());
            packed != nullptr ? packed->read(part, to) : void(std::memcpy(to, part.data(), part.size()));
        });
    }

    bool is_packed(const Tensor& tensor) {
        const std::scoped_lock lock(mutex_);
        return packed_.contains(static_cast<std::byte*>(tensor.data));
    }

    std::vector<PackedWeights> packed(const Tensor& tensor) {
        const std::scoped_lock lock(mutex_);
        const auto [entry, is_new] =
            packed_.try_emplace(static_cast<std::byte*>(tensor.data), tensor, tensor.data, false, widens_);
        // Only now, so that a failure to pack loses nothing.
        if (is_new) release_pages(entry->second.place());
        return entry->second.parts();
    }

  private:
    PackedTensor& take_whole(const Tensor& tensor, Bytes range, const std::byte* source) {
        if (cache_ && is_routed(tensor))
            return packed_.try_emplace(range.data(), tensor, stream(*cache_, tensor, source)).first->second;
        if (cache_) room_for_dense_ -= std::ssize(range);
        if (cache_ && room_for_dense_ < 0) {
            throw Error(Status::out_of_memory,
                        "the weights besides the experts do not fit in the available memory. To "
                        "run those from the file, set MOEQ_DENSE=0");
        }
        const bool is_mapped = find_mapping({source, range.size()}).has_value();
        return packed_.try_emplace(range.data(), tensor, source, is_mapped, widens_).first->second;
    }

    /// Calls `visit(part, tensor)` for the parts of a range in turn, with null for those that are plain memory.
    void for_each_part(Bytes range, auto visit) {
        std::byte* done = range.data();
        for (auto& [start, tensor] : packed_) {
            const Bytes shared = overlap(range, tensor.place());
            if (shared.empty()) continue;
            visit(Bytes(done, shared.data()), nullptr);
            visit(shared, &tensor);
            done = shared.data() + shared.size();
        }
        visit(Bytes(done, range.data() + range.size()), nullptr);
    }

    /// Calls `write(part, to)` with where each part of the range is kept.
    void change(Bytes range, auto write) {
        for_each_part(range, [&](Bytes part, PackedTensor* packed) {
            write(part, packed != nullptr ? packed->edit(part) : part.data());
        });
    }

    /// Whether no tensor is packed there.
    bool has_place_for(Bytes range) const {
        return std::ranges::all_of(packed_,
                                   [&](const auto& entry) { return overlap(range, entry.second.place()).empty(); });
    }

    /// Before the range is written: puts the packed tensors that it touches back in ggml's layout, if they have a
    /// place.
    void make_plain(Bytes range) {
        ++packed_totals().changes;
        std::erase_if(packed_, [&](const auto& entry) {
            const Bytes place = entry.second.place();
            const size_t shared = entry.second.has_place ? overlap(range, place).size() : 0;
            if (shared != 0 && shared != place.size()) entry.second.read(place, place.data());
            return shared != 0;
        });
    }

    Reservation memory_;
    std::shared_ptr<const ExpertCache> cache_;  // if experts are streamed
    int64_t room_for_dense_ = default_ram_budget(spare_memory().value_or(INT64_MAX));
    bool widens_;
    PackingProgress progress_;
    std::mutex mutex_;
    std::map<std::byte*, PackedTensor> packed_;
};

Bytes range_of(const Tensor* tensor, size_t offset, size_t size) {
    return {static_cast<std::byte*>(tensor->data) + offset, size};
}

ggml::Buffer* allocate(ggml::BufferType* type, size_t size) {
    const auto spare = spare_memory();
    if (!has_claimed_experts() && spare && std::cmp_greater(size, *spare) && !Settings::get().repack) {
        say(fmt::format("packed weights need {} MiB, and {} MiB are available. To run from the file, pass --no-repack",
                        size >> 20, *spare >> 20));
        return nullptr;
    }
    std::unique_ptr<Buffer> made;
    try {
        made = std::make_unique<Buffer>(size);
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
    using Handle = ggml::Buffer*;
    HostObject<ggml::Buffer> calls;
    calls.set_function(Member::buffer_free, [](Handle buffer) { delete &Buffer::of(buffer); });
    calls.set_function(Member::buffer_base, [](Handle buffer) -> void* { return Buffer::of(buffer).memory().data(); });
    calls.set_function(Member::buffer_fill,
                       [](Handle buffer, Tensor* tensor, uint8_t value, size_t offset, size_t size) {
                           Buffer::of(buffer).fill(range_of(tensor, offset, size), value);
                       });
    // This call has no result, so a failure goes to the model's loader as an exception.
    calls.set_function(Member::buffer_write,
                       [](Handle buffer, Tensor* tensor, const std::byte* data, size_t offset, size_t size) {
                           try {
                               Buffer::of(buffer).write(*tensor, range_of(tensor, offset, size), data,
                                                        ggml::backend_buffer_get_usage(buffer) == ggml::kWeightsUsage);
                           } catch (const Error& error) {
                               say(error.what());  // since several hosts hide their log
                               throw;
                           }
                       });
    calls.set_function(Member::buffer_read,
                       [](Handle buffer, const Tensor* tensor, std::byte* data, size_t offset, size_t size) {
                           Buffer::of(buffer).read(range_of(tensor, offset, size), data);
                       });
    calls.set_function(Member::buffer_clear, [](Handle buffer, uint8_t value) {
        Buffer::of(buffer).fill(Buffer::of(buffer).memory(), value);
    });
    return ggml::backend_buffer_init(type, calls, made.release(), size);
}

HostObject<ggml::BufferType> packed_type;

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): tensors are never temporaries
const Tensor& base_of(const Tensor& tensor) { return tensor.view_src != nullptr ? *tensor.view_src : tensor; }

}  // namespace

ggml::BufferType* packed_buffer_type(ggml::Device* device) {
    static std::once_flag once;
    std::call_once(once, [device] {
        packed_type.set(Member::type_device, device);
        packed_type.set_function(Member::type_name, [](ggml::BufferType*) { return "MOEQ_PACKED"; });
        packed_type.set_function(Member::type_allocate, allocate);
        packed_type.set_function(Member::type_alignment, [](ggml::BufferType*) { return kAlignment; });
        // A loader reads files straight into a host type, so this is none while it holds anything. But `--fit` counts
        // only host types against the memory, and it plans with buffers of no size, before any is allocated.
        packed_type.set_function(Member::type_is_host, [](ggml::BufferType*) { return live_buffers == 0; });
    });
    return packed_type.handle();
}

bool is_packed_type(ggml::BufferType* type) { return type == packed_type.handle(); }

bool in_packed_buffer(const Tensor& tensor) {
    ggml::Buffer* buffer = base_of(tensor).buffer;
    return buffer != nullptr && is_packed_type(ggml::backend_buffer_get_type(buffer));
}

bool is_packed(const Tensor& tensor) {
    const Tensor& base = base_of(tensor);
    // A loader that only plans uses buffers of no size, which have no context.
    return in_packed_buffer(base) && ggml::backend_buffer_get_size(base.buffer) != 0 &&
           Buffer::of(base.buffer).is_packed(base);
}

std::vector<PackedWeights> packed_weights(const Tensor& tensor) { return Buffer::of(tensor.buffer).packed(tensor); }

PackedTotals& packed_totals() {
    static PackedTotals totals;
    return totals;
}

}  // namespace moeq::plugin
