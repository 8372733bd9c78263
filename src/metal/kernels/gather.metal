// Tokens as operands, in the order of the plan. Like weights, each row is divided by a power of two.

/// A threadgroup for each row. The grid is [row of a tile][tile], or with no plan [row].
KERNEL(gather, GatherJob) {
    const int threads = kGatherSimds * kLanes;
    const int first = int(simd * kLanes + lane);
    const long row = long(group.y) * kTileTokens + group.x;
    const int slot = job.slot_of_row != nullptr ? job.slot_of_row[row] : 0;
    const long source = (job.slot_of_row != nullptr ? long(slot / job.out.slots_per_source) : row) * job.cols;
    const int cols = slot != kPadding ? job.cols : 0;

    int exponent = 0;
    if (kOperandBytes == 2) {
        uint largest = 0;
        for (int col = first; col < cols; col += threads) {
            largest = max(largest, magnitude_bits(load_float(job.source, job.source_type, source + col)));
        }
        threadgroup uint* const of_simds = reinterpret_cast<threadgroup uint*>(shared);
        largest = simd_max(largest);
        if (lane == 0) of_simds[simd] = largest;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (int other = 0; other < kGatherSimds; ++other) largest = max(largest, of_simds[other]);
        exponent = row_exponent(largest);
    }
    if (first == 0) job.out.exponents[row] = exponent;
    for (int col = first; col < job.out.stride; col += threads) {
        const float value = col < cols ? load_float(job.source, job.source_type, source + col) : 0.0f;
        store_float(job.out.values, kOperandBytes == 2 ? kF16 : kF32, row * job.out.stride + col,
                    value * power_of_two(-exponent));
    }
}
