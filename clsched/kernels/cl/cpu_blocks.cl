// A transpose in cache-sized tiles. A tile is taken in strips, one cache line wide, down all of its source rows. Square
// blocks of 16 bytes a side are transposed in registers, into a buffer that holds the strip's destination rows and
// stays in the first-level cache. Those rows then go out as whole cache lines. Meanwhile the next tile is prefetched,
// in the source's order, so that reading and writing overlap.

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

// Transposes `width` columns of SIDE source rows into the buffer. The last block is moved back to end with them.
static inline void SIZED(transpose_band)(local uchar *to, long pitch, global const uchar *from,
                                         global const long *rows, long width) {
    for (long step = 0; step < width; step += SIDE) {
        const long c = MIN(step, width - SIDE);
        uchar16 block[SIDE];
#pragma unroll
        for (int k = 0; k < SIDE; k++) block[k] = LOAD_WORD(from + rows[k] + c * SIZE);
        SIZED(transpose)(block);
#pragma unroll
        for (int k = 0; k < SIDE; k++) STORE_WORD(local, to + (c + k) * pitch, block[k]);
    }
}

kernel void SIZED(blocks)(ARGUMENTS(Blocks tile), local uint4 *scratch) {
    global const long *src_rows = TABLE(long, tile.src_rows), *dst_rows = TABLE(long, tile.dst_rows);
    const long src_count = tile.src_count, dst_count = tile.dst_count, pitch = tile.pitch;
    const long width = MIN(64 / SIZE, dst_count), dst_row_bytes = src_count * SIZE;
    local uchar *buffer = (local uchar *)scratch;
    FOR_EACH_TILE(index) {
        const Place place = LOCATE(index), next = LOCATE(index + 1);
        long ahead_row = 0, ahead_byte = 0;  // how far the next tile has been prefetched
        for (long strip = 0; strip < dst_count; strip += width) {
            const long left = MIN(strip, dst_count - width);
            for (long c = strip; c < left + width; c++) prefetch_ends(dst + place.dst + dst_rows[c], dst_row_bytes);
            for (long band = 0; band < src_count; band += SIDE) {
#pragma unroll
                for (int k = 0; k < SIDE; k++) {
                    if (ahead_row == src_count) continue;
                    PREFETCH(src0 + next.src[0] + src_rows[ahead_row] + ahead_byte);
                    if ((ahead_byte += 64) >= dst_count * SIZE) ahead_byte = 0, ahead_row++;
                }
                const long top = MIN(band, src_count - SIDE);
                SIZED(transpose_band)(buffer + top * SIZE, pitch, src0 + place.src[0] + left * SIZE, src_rows + top, width);
            }
            for (long c = strip; c < left + width; c++) {
                copy_row_from_local(dst + place.dst + dst_rows[c], buffer + (c - left) * pitch, dst_row_bytes, tile.streaming);
            }
        }
    }
    FINISH_STREAMING();
}

#undef SIDE
#endif
