// A launch of the experts' kernel.

KERNEL void hetlink_experts(struct routing r) {
    SHARED struct tallies tallies;
    for (u32 column = BLOCK; r.does == SORTS && column < r.sort.columns; column += BLOCKS) sort_column(r.sort, &tallies, column);
    if (r.does == MEASURES) SHARE_OUT(peer, r.measure.ranks, 0) measure_peer(r.measure, peer);
    for (u32 row = BLOCK; r.does == SCATTERS && row < r.scatter.rows; row += BLOCKS) scatter_row(r.scatter, row);
    for (u32 row = BLOCK; r.does == SUMS && row < r.sum.rows; row += BLOCKS) sum_row(r.sum, row);
}
