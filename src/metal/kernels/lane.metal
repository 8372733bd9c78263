// What the decoders are made of. A thread decodes one row, as a vector lane does on the CPU, so the loads of a
// SIMD-group are aligned and side by side. The decoders come next: ../writer makes them from the formats' own.

struct Row {
    int expert;
    long panel;  ///< Counting through all experts.
    int lane;
};

inline Row row_of(constant Bank& bank, int expert, int panel, int lane) {
    return Row{expert, long(expert) * bank.panel_count + panel, lane};
}

inline device const uchar* block_of(constant Bank& bank, Row row, int index, int block_bytes) {
    return bank.panels + row.panel * bank.panel_bytes + long(index) * block_bytes * kLanes;
}

/// The unit that the row had at this offset of its source block.
template <class T>
inline T unit(device const uchar* block, Row row, int offset) {
    return element<T>(block + offset * kLanes, row.lane);
}

inline uint map_bytes(constant uchar* table, uint indices) {
    return uint(table[indices & 15u]) | uint(table[indices >> 8 & 15u]) << 8 | uint(table[indices >> 16 & 15u]) << 16 |
           uint(table[indices >> 24 & 15u]) << 24;
}

inline float code_at(thread const uint* codes, int col) { return float(codes[col / 4] >> (col % 4 * 8) & 255u); }

/// Counting through all panels. Columns past the row's end repeat its last group.
inline long side_group(constant Bank& bank, Row row, int col) {
    col = min(col, bank.cols - 1);
    const bool indexed = bank.group_index != nullptr;
    const int group = indexed ? bank.group_index[long(row.expert) * bank.cols + col] : col / bank.group_cols;
    return row.panel * bank.groups + group;
}

inline float side_scale(constant Bank& bank, Row row, int col) {
    if (bank.scales == nullptr) return 1.0f;
    const long first = side_group(bank, row, col) * bank.scale_rows;
    return load_float(bank.scales, bank.scale_type, first + (bank.scale_rows == 1 ? 0 : row.lane));
}

inline float side_bias(constant Bank& bank, Row row, int col) {
    const long index = side_group(bank, row, col) * kLanes + row.lane;
    if (bank.zero_bytes > 1) return load_float(bank.zeros, bank.scale_type, index);
    return -float(bank.zeros == nullptr ? bank.usual_zero : int(bank.zeros[index])) * side_scale(bank, row, col);
}
