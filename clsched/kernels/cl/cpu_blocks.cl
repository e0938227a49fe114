// A transpose in cache-sized tiles. A tile's source rows are read a few at a time, from start to end, while the next
// few are prefetched. Square blocks of 16 bytes a side are transposed in registers, into a buffer that is in the
// destination's order. Meanwhile the rows of the tile before go out of a second buffer, as whole cache lines, so
// that reading and writing overlap.

#if SIZE == 1
typedef struct {
    uint src_rows, src_count;    // table of offsets; a source row has dst_count elements
    uint dst_rows, dst_count;    // and a destination row has src_count
    uint pitch, streaming;       // the bytes between the buffer's rows
} Blocks;

static inline void write_rows(global uchar *to, global const long *rows, local const uchar *buffer, int pitch, int bytes,
                              int begin, int end, bool streaming) {
    for (int c = begin; c < end; c++) {
        if (streaming) copy_row_from_local(to + rows[c], buffer + c * pitch, bytes, true);
        else copy_row_from_local(to + rows[c], buffer + c * pitch, bytes, false);
    }
}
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
    const int rows_per_band = dst_count * SIDE / src_count + 1;
    local uchar *buffer = (local uchar *)scratch, *full = buffer + pitch * dst_count;
    global uchar *to = dst;
    int written = dst_count;  // rows of the full buffer
    FOR_EACH_TILE(index) {
        const Place place = LOCATE(index);
        const Place next = LOCATE(index + 1);
        for (int band = 0; band < src_count; band += SIDE) {
            const int r = min(band, src_count - SIDE), ahead = band + max(SIDE, 8);
            global const long *soon = src_rows + (ahead < src_count ? min(ahead, src_count - SIDE) : min(ahead - src_count, src_count - SIDE));
            global const uchar *from = src + place.src, *later = src + (ahead < src_count ? place.src : next.src);
            for (int step = 0; step < dst_count; step += SIDE) {
                const int c = min(step, dst_count - SIDE);
                uchar16 block[SIDE];
                if (step % (4 * SIDE) == 0) {
#pragma unroll
                    for (int k = 0; k < SIDE; k++) PREFETCH(later + soon[k] + step * SIZE);
                }
#pragma unroll
                for (int k = 0; k < SIDE; k++) block[k] = LOAD_WORD(from + src_rows[r + k] + c * SIZE);
                SIZED(transpose)(block);
#pragma unroll
                for (int k = 0; k < SIDE; k++) STORE_WORD(local, buffer + (c + k) * pitch + r * SIZE, block[k]);
            }
            const int upto = min(written + rows_per_band, dst_count);
            write_rows(to, dst_rows, full, pitch, src_count * SIZE, written, upto, tile.streaming);
            written = upto;
        }
        local uchar *emptied = full;
        full = buffer, buffer = emptied, to = dst + place.dst, written = 0;
    }
    write_rows(to, dst_rows, full, pitch, src_count * SIZE, written, dst_count, tile.streaming);
    FINISH_STREAMING();
}

#undef SIDE
#endif
