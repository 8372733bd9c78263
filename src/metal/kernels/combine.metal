/// A thread for each output, which adds its slots in order. The grid is [kCombineSimds * kLanes columns][row].
KERNEL(combine, CombineJob) {
    const int col = int((group.x * kCombineSimds + simd) * kLanes + lane);
    if (col >= job.cols) return;
    const long index = long(group.y) * job.cols + col;
    const int first = int(group.y) * job.slots_per_row;
    float sum = job.base != nullptr ? job.base[index] : 0.0f;
    for (int slot = first; slot < first + job.slots_per_row; ++slot) {
        if (job.ids[slot] < 0) continue;
        sum = fma(job.weights != nullptr ? job.weights[slot] : 1.0f, job.products[long(slot) * job.cols + col], sum);
    }
    store_float(job.out, job.out_type, index, sum);
}
