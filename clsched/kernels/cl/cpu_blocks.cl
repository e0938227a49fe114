// A transpose in cache-sized tiles. A tile's source rows are read a few at a time, from start to end, while the next
// few are prefetched. Square blocks of 16 bytes a side are transposed in registers, into a buffer that is in the
// destination's order. The buffer's rows then go out as whole cache lines.

#if SIZE == 1
typedef struct {
    uint src_rows, src_count;    // table of offsets; a source row has dst_count elements
    uint dst_rows, dst_count;    // and a destination row has src_count
    uint pitch, streaming;       // the bytes between the buffer's rows
} Blocks;
#endif

#if SIZE < 16
#define SIDE (16 / SIZE)

// Interleaves the elements of a and b: the first half of the result goes to *low, the second to *high.
static inline void SIZED(zip)(uchar16 a, uchar16 b, uchar16 *low, uchar16 *high) {
#if SIZE == 1
    *low = (uchar16)(a.lo, b.lo).s08192a3b4c5d6e7f;
    *high = (uchar16)(a.hi, b.hi).s08192a3b4c5d6e7f;
#elif SIZE == 2
    *low = as_uchar16(((ushort8)(as_ushort8(a).lo, as_ushort8(b).lo)).s04152637);
    *high = as_uchar16(((ushort8)(as_ushort8(a).hi, as_ushort8(b).hi)).s04152637);
#elif SIZE == 4
    *low = as_uchar16(((uint4)(as_uint4(a).lo, as_uint4(b).lo)).s0213);
    *high = as_uchar16(((uint4)(as_uint4(a).hi, as_uint4(b).hi)).s0213);
#else
    *low = (uchar16)(a.lo, b.lo);
    *high = (uchar16)(a.hi, b.hi);
#endif
}

// log2(SIDE) perfect shuffles of the rows transpose a square.
static inline void SIZED(transpose)(uchar16 *rows) {
#pragma unroll
    for (int round = 1; round < SIDE; round *= 2) {
        uchar16 zipped[SIDE];
#pragma unroll
        for (int k = 0; k < SIDE / 2; k++) SIZED(zip)(rows[k], rows[k + SIDE / 2], zipped + 2 * k, zipped + 2 * k + 1);
#pragma unroll
        for (int k = 0; k < SIDE; k++) rows[k] = zipped[k];
    }
}

kernel void SIZED(blocks)(ARGUMENTS(Blocks tile), local uint4 *scratch) {
    global const long *src_rows = TABLE(long, tile.src_rows), *dst_rows = TABLE(long, tile.dst_rows);
    const int src_count = tile.src_count, dst_count = tile.dst_count, pitch = tile.pitch;
    local uchar *buffer = (local uchar *)scratch;
    FOR_EACH_TILE(index) {
        const Place place = LOCATE(index);
        const Place next = LOCATE(index + 1);
        for (int band = 0; band < src_count; band += SIDE) {
            const int r = MIN(band, src_count - SIDE), ahead = band + MAX(SIDE, 8);
            global const long *soon = src_rows + (ahead < src_count ? MIN(ahead, src_count - SIDE) : MIN(ahead - src_count, src_count - SIDE));
            global const uchar *from = src + place.src, *later = src + (ahead < src_count ? place.src : next.src);
            for (int step = 0; step < dst_count; step += SIDE) {
                const int c = MIN(step, dst_count - SIDE);
                uchar16 block[SIDE];
                if (step % (4 * SIDE) == 0) {
#pragma unroll
                    for (int k = 0; k < SIDE; k++) PREFETCH(later + soon[k] + step * SIZE);
                }
#pragma unroll
                for (int k = 0; k < SIDE; k++) block[k] = LOAD_WORD(from + src_rows[r + k] + c * SIZE);
                SIZED(transpose)(block);
                local uchar *row = buffer + (long)c * pitch + r * SIZE;
#pragma unroll
                for (int k = 0; k < SIDE; k++, row += pitch) STORE_WORD(local, row, block[k]);
            }
        }
        for (int c = 0; c < dst_count; c++) {
            global uchar *to = dst + place.dst + dst_rows[c];
            if (tile.streaming) copy_row_from_local(to, buffer + c * pitch, src_count * SIZE, true);
            else copy_row_from_local(to, buffer + c * pitch, src_count * SIZE, false);
        }
    }
    FINISH_STREAMING();
}

#undef SIDE
#endif
