// Long rows that are contiguous on both sides, but start at any byte. A work-item owns aligned 16-byte words of the
// destination. It loads the two aligned source words that each one straddles, and shifts them together. Only a row's
// first and last word are stored in parts.

typedef struct {    // the grid is over the rows
    Divisor words;  // that a row can touch
    uint row_words, last_bytes, count;
} Rows;

static inline void store_part(global uchar *to, uint part, int at, int begin, int end) {
    if (at >= begin && at + 4 <= end) {
        *(global uint *)(to + at) = part;
    } else if (at + 4 > begin && at < end) {
#pragma unroll
        for (int b = 0; b < 4; b++) {
            if (at + b >= begin && at + b < end) to[at + b] = part >> 8 * b;
        }
    }
}

kernel void rows(ARGUMENTS(Rows copy)) {
    const uint start = (first + get_group_id(0)) * (2 * GROUP) + get_local_id(0), count = copy.count;
    const Divisor words = copy.words;
    uint4 low[2], high[2];
    long targets[2];
    int shifts[2], begins[2], ends[2];  // bytes [begin, end) of the word are inside the row
#pragma unroll
    for (int k = 0; k < 2; k++) {
        begins[k] = ends[k] = 0;
        if (start + k * GROUP >= count) continue;
        const uint row = quotient(start + k * GROUP, words), word = start + k * GROUP - row * words.value;
        const Place place = LOCATE(row);
        const long along = 16L * word - (place.dst & 15), from = place.src[0] + along;
        targets[k] = place.dst + along;
        shifts[k] = from & 15;
        begins[k] = max(-along, 0L);
        ends[k] = clamp(16L * copy.row_words + copy.last_bytes - along, 0L, 16L);
        // A source word that holds none of those bytes may lie outside the buffer.
        global const uint4 *source = (global const uint4 *)(src0 + (from & ~15L));
        low[k] = ends[k] && shifts[k] + begins[k] < 16 ? source[0] : 0;
        high[k] = shifts[k] + ends[k] > 16 ? source[1] : 0;
    }
#pragma unroll
    for (int k = 0; k < 2; k++) {
        if (!ends[k]) continue;
        const uint4 word = funnel(low[k], high[k], shifts[k]);
        global uchar *to = dst + targets[k];
        if (ends[k] - begins[k] == 16) {
            *(global uint4 *)to = word;
        } else {
            store_part(to, word.x, 0, begins[k], ends[k]);
            store_part(to, word.y, 4, begins[k], ends[k]);
            store_part(to, word.z, 8, begins[k], ends[k]);
            store_part(to, word.w, 12, begins[k], ends[k]);
        }
    }
}
