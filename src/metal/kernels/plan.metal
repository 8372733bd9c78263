// Sorts slots by expert. Each threadgroup is one SIMD-group, and nothing is atomic, so the order never varies.

/// A threadgroup for each expert.
KERNEL(histogram, Plan) {
    int count = 0;
    for (int slot = int(lane); slot < job.slots; slot += kLanes) count += job.ids[slot] == int(group.x) ? 1 : 0;
    count = simd_sum(count);
    if (lane == 0) job.counts[group.x] = count;
}

/// One threadgroup.
KERNEL(scan, Plan) {
    int total = 0;
    for (int first = 0; first < job.experts; first += kLanes) {
        const int expert = first + int(lane);
        const int tiles = expert < job.experts ? ceil_div(job.counts[expert], kTileTokens) : 0;
        const int earlier = simd_prefix_exclusive_sum(tiles);
        if (expert < job.experts) job.first_tile[expert] = total + earlier;
        total += simd_sum(tiles);
    }
    for (int grid = int(lane); grid < job.grid_count; grid += kLanes) job.grids[grid].height = uint(total);
}

/// A threadgroup for each expert.
KERNEL(place, Plan) {
    const int expert = int(group.x);
    const int count = job.counts[expert];
    const int tiles = ceil_div(count, kTileTokens);
    device int* const rows = job.slot_of_row + job.first_tile[expert] * kTileTokens;
    for (int first = 0, placed = 0; placed < count; first += kLanes) {
        const int slot = first + int(lane);
        const int mine = slot < job.slots && job.ids[slot] == expert ? 1 : 0;
        const int earlier = simd_prefix_exclusive_sum(mine);
        if (mine != 0) rows[placed + earlier] = slot;
        placed += simd_sum(mine);
    }
    for (int row = count + int(lane); row < tiles * kTileTokens; row += kLanes) rows[row] = kPadding;
    for (int index = int(lane); index < tiles; index += kLanes) {
        device Tile& tile = job.tiles[job.first_tile[expert] + index];
        tile.expert = expert;
        tile.count = min(count - index * kTileTokens, kTileTokens);
    }
}
