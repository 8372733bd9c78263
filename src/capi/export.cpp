#include <memory>

#include "capi/bridge.hpp"

using namespace moeq;
using namespace moeq::capi;

moeq_status moeq_experts_export(const moeq_experts* experts, int64_t id, const moeq_export_part* const* parts,
                                size_t count) {
    return guard([&] {
        ExportOptions options;
        std::vector<moeq_weights**> results;
        for (const moeq_export_part* given : to_span(parts, count, "parts")) {
            const auto part = widen<moeq_export_part>(&non_null(given, "a part"), MOEQ_EXPORT_PART_INIT, "a part");
            const auto bytes = [](moeq_buffer b) {
                return to_span(static_cast<std::byte*>(b.data), b.bytes, "a buffer");
            };
            options.buffers.push_back({bytes(part.gate_up), bytes(part.down), bytes(part.gate_up_scales),
                                       bytes(part.down_scales), bytes(part.gate_up_zero_points),
                                       bytes(part.down_zero_points)});
            options.ranges.push_back({part.first, part.end});
            results.push_back(part.weights);
        }
        if (std::ranges::all_of(options.ranges, [](ExportRange range) { return (range.first | range.end) == 0; })) {
            options.parts = static_cast<int64_t>(count);
            options.ranges.clear();
        }

        // All the handles are made before any is given away.
        std::vector<std::unique_ptr<moeq_weights>> handles;
        for (const ExpertPart& part : non_null(experts, "experts").value.export_expert(id, options)) {
            for (const Weights* one : {part.gate ? &*part.gate : nullptr, &part.up, &part.down}) {
                handles.push_back(one != nullptr ? std::make_unique<moeq_weights>(moeq_weights{*one}) : nullptr);
            }
        }
        for (size_t i = 0; i < handles.size(); ++i) {
            if (results[i / 3] != nullptr) results[i / 3][i % 3] = handles[i].release();
        }
    });
}
