// The two products. In both, a SIMD-group has one panel of one matrix. With a gate, the first half of a threadgroup has
// the up matrix and the second half the gate, and their sums meet in threadgroup memory for the activation.

/// A step of a row, divided by the row's power of two.
inline void load_operands(bool of_gate, constant Bank& bank, Row row, int step, thread float* weights) {
    if (kGateFormat != kNoGate && kGateFormat != kFormat && of_gate) {
        load_step(kGateFormat, bank, row, step, weights);
    } else {
        load_step(kFormat, bank, row, step, weights);
    }
    const float inverse = power_of_two(-exponent_of(bank, row));
    UNROLL
    for (int col = 0; col < kLanes; ++col) weights[col] *= inverse;
}

/// A SIMD-group decodes a step of its panel into its own threadgroup memory, as [col][row], and multiplies it with the
/// tile's tokens. So the loop waits for no other SIMD-group.
template <class Operand>
inline void multiply_tile(constant ProductJob& job, threadgroup float* shared, uint3 group, int simd, int lane) {
    constexpr int kMostSlices = kMostTileTokens / kSlice;
    constexpr int kPanelSlices = kLanes / kSlice;
    constexpr int kOwnFloats = kLanes * kLanes * sizeof(Operand) / sizeof(float);
    const bool of_gate = simd >= job.tile_panels;
    constant Bank& bank = job.banks[of_gate ? 1 : 0];
    const int panel = int(group.x) * job.tile_panels + simd % job.tile_panels;
    const Row row = row_of(bank, job.plan.tiles[group.y].expert, panel, lane);
    const int count = job.plan.tiles[group.y].count;
    const long first_row = long(group.y) * kTileTokens;
    device const Operand* const tokens =
        reinterpret_cast<device const Operand*>(job.in.values) + first_row * job.in.stride;
    threadgroup float* const own = shared + simd * kOwnFloats;
    threadgroup Operand* const decoded = reinterpret_cast<threadgroup Operand*>(own);

    simdgroup_float8x8 sums[kMostSlices][kPanelSlices];
    UNROLL
    for (int i = 0; i < kMostSlices * kPanelSlices; ++i) {
        sums[i / kPanelSlices][i % kPanelSlices] = make_filled_simdgroup_matrix<float, kSlice, kSlice>(0.0f);
    }
    const int steps = panel < bank.panel_count ? job.in.stride / kLanes : 0;
    for (int step = 0; step < steps; ++step) {
        float weights[kLanes];
        load_operands(of_gate, bank, row, step, weights);
        UNROLL
        for (int col = 0; col < kLanes; ++col) decoded[col * kLanes + lane] = Operand(weights[col]);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL
        for (int col = 0; col < kLanes; col += kSlice) {
            simdgroup_matrix<Operand, kSlice, kSlice> right[kPanelSlices];
            UNROLL
            for (int j = 0; j < kPanelSlices; ++j)
                simdgroup_load(right[j], decoded + col * kLanes + j * kSlice, kLanes);
            UNROLL
            for (int i = 0; i < kMostSlices; ++i) {
                if (i * kSlice >= kTileTokens || i * kSlice >= count) break;
                simdgroup_matrix<Operand, kSlice, kSlice> left;
                simdgroup_load(left, tokens + i * kSlice * job.in.stride + step * kLanes + col, ulong(job.in.stride));
                UNROLL
                for (int j = 0; j < kPanelSlices; ++j) {
                    simdgroup_multiply_accumulate(sums[i][j], left, right[j], sums[i][j]);
                }
            }
        }
        simdgroup_barrier(mem_flags::mem_threadgroup);
    }

    // Which thread holds which element of a matrix is not specified, so the sums go through memory, as [token][row].
    UNROLL
    for (int i = 0; i < kMostSlices; ++i) {
        if (i * kSlice >= kTileTokens || i * kSlice >= count) break;
        UNROLL
        for (int j = 0; j < kPanelSlices; ++j) simdgroup_store(sums[i][j], own + j * kSlice, kLanes);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (int token = 0; token < min(count - i * kSlice, int(kSlice)) && !of_gate; ++token) {
            const long index = first_row + i * kSlice + token;
            const int at = token * kLanes + lane;
            const float gate_sum = kGateFormat != kNoGate ? own[job.tile_panels * kOwnFloats + at] : 0.0f;
            write_output(job, row, panel, Slot{job.plan.slot_of_row[index], job.in.exponents[index]}, own[at],
                         gate_sum);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
}

/// The grid is [tile_panels panels][tile], and the plan has set its height.
KERNEL(gemm, ProductJob) {
    if (kOperandBytes == 2) {
        multiply_tile<half>(job, shared, group, int(simd), int(lane));
    } else {
        multiply_tile<float>(job, shared, group, int(simd), int(lane));
    }
}

/// It rounds weights as the GEMM does, so a token's error does not depend on which of them runs.
template <class Operand>
inline void multiply_slot(constant ProductJob& job, threadgroup float* shared, uint3 group, int simd, int lane) {
    const int slot = int(group.y);
    const int expert = job.plan.ids[slot];
    if (expert < 0) return;
    const bool of_gate = simd >= kMatvecSplits;
    constant Bank& bank = job.banks[of_gate ? 1 : 0];
    const Row row = row_of(bank, expert, int(group.x), lane);
    const int source = slot / job.in.slots_per_source;
    device const vec<Operand, 4>* const token =
        reinterpret_cast<device const vec<Operand, 4>*>(job.in.values) + long(source) * (job.in.stride / 4);

    const int steps = job.in.stride / kLanes;
    const int split = simd % kMatvecSplits;
    float sums[4] = {};
    for (int step = steps * split / kMatvecSplits; step < steps * (split + 1) / kMatvecSplits; ++step) {
        float weights[kLanes];
        load_operands(of_gate, bank, row, step, weights);
        UNROLL
        for (int col = 0; col < kLanes; col += 4) {
            const vec<Operand, 4> quad = token[(step * kLanes + col) / 4];
            UNROLL
            for (int i = 0; i < 4; ++i) sums[i] = fma(float(Operand(weights[col + i])), float(quad[i]), sums[i]);
        }
    }
    shared[simd * kLanes + lane] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simd != 0) return;
    float sum = 0.0f;
    float gate_sum = 0.0f;
    for (int other = 0; other < kMatvecSplits; ++other) {
        sum += shared[other * kLanes + lane];
        if (kGateFormat != kNoGate) gate_sum += shared[(kMatvecSplits + other) * kLanes + lane];
    }
    write_output(job, row, int(group.x), Slot{slot, job.in.exponents[source]}, sum, gate_sum);
}

/// For few tokens, with no plan. The grid is [panel][slot].
KERNEL(matvec, ProductJob) {
    if (kOperandBytes == 2) {
        multiply_slot<half>(job, shared, group, int(simd), int(lane));
    } else {
        multiply_slot<float>(job, shared, group, int(simd), int(lane));
    }
}
