// Weights as operands. Each row is divided by a power of two, so that f16 holds it whatever its size.

/// A step of the row's weights, with zeros past its end.
inline void load_step(int format, constant Bank& bank, Row row, int step, thread float* weights) {
    decode(format, bank, row, step, weights);
    const int count = bank.cols - step * kLanes;
    if (count >= kLanes) return;
    UNROLL
    for (int col = 0; col < kLanes; ++col) weights[col] = col < count ? weights[col] : 0.0f;
}

inline int exponent_of(constant Bank& bank, Row row) {
    return kOperandBytes == 2 ? int(bank.exponents[row.panel * kLanes + row.lane]) : 0;
}

/// Runs once, when an operator is built. The grid is [panel][expert], with one SIMD-group each.
KERNEL(measure, MeasureJob) {
    constant Bank& bank = job.bank;
    const Row row = row_of(bank, int(group.y), int(group.x), int(lane));
    uint largest = 0;
    for (int step = 0; step < ceil_div(bank.cols, kLanes); ++step) {
        float weights[kLanes];
        load_step(kFormat, bank, row, step, weights);
        UNROLL
        for (int col = 0; col < kLanes; ++col) largest = max(largest, magnitude_bits(weights[col]));
    }
    bank.exponents[row.panel * kLanes + row.lane] = int8_t(row_exponent(largest));
}
