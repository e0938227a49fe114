// Counts a share of the elements in local memory, and adds that to the int64 counts in the destination.
//
// An element's slot is the number of edges that it has reached, so slot 0 is under the range. A float estimate gives
// the slot, and histogram.py has worked out how near an edge that may be wrong. There the element is compared with the
// edges exactly, as an unsigned key. Single bytes are counted as they are, and find their bins at the end.
//
// Each counter has several copies, side by side. Neighbouring work-items on a GPU, and neighbouring elements on a CPU,
// use different ones, so a constant background is counted as fast as noise.

#ifndef HISTOGRAM_SHARED
#define HISTOGRAM_SHARED
typedef struct {  // The grid is over the rows.
    Format from;
    Divisor words;                     // That a row can touch.
    uint row_words, last_bytes;        // A row's length.
    uint word_count, unit_words;       // In all, and in a unit of work.
    uint edges, edge_count;            // Table of the least key that reaches each edge. For bytes: of their bins.
    uint slot_count, bins, copies;     // There are 2 to the power of `copies`.
    float low, scale, offset, margin;  // The estimate is sure if it is within `margin` of a whole number.
} Histogram;

#if GROUP == 1
#define INCREMENT(counter) (*(counter))++
#else
#define INCREMENT(counter) atomic_inc(counter)
#endif
#endif

INLINE uint SIZED(slot)(LANE bits, const Histogram *h, global const uchar *tables) {
#if SIZE == 1
    return bits;
#else
#if SIZE == 2
    const float x = decode_1(bits, &h->from, SIZE);
#elif SIZE == 4
    const float x = h->from.kind == SIGNED ? (float)(int)bits : h->from.kind == UNSIGNED ? (float)bits : as_float(bits);
#else
    float x = h->from.kind == SIGNED ? (float)(long)bits : (float)bits;
#if FLOAT64
    if (h->from.kind == PLAIN_FLOAT) x = as_double(bits);
#endif
#endif
    const float unbounded = (x - h->low) * h->scale + h->offset, estimate = CLAMP(unbounded, 0.0f, (float)h->edge_count);
    const float shifted = estimate + 0x1p23f, error = estimate - (shifted - 0x1p23f);
    const uint slot = as_uint(shifted) & 0xFFFF;
    if (as_float(as_uint(error) & 0x7FFFFFFF) <= h->margin) return slot;

    const LANE sign = (LANE)1 << (8 * SIZE - 1);
    const LANE key = h->from.kind == UNSIGNED ? bits : h->from.kind > SIGNED && bits & sign ? bits ^ (2 * sign - 1) : bits ^ sign;
    uint low = h->margin < 0 ? 0 : slot - (error < 0), high = h->margin < 0 ? h->edge_count : low + 1;
    while (low < high) {
        const uint middle = (low + high) / 2;
        if (middle < h->edge_count && key >= TABLE(LANE, h->edges)[middle]) low = middle + 1;
        else high = middle;
    }
    return low;
#endif
}

kernel void SIZED(histogram)(ARGUMENTS(Histogram given), local uint4 *scratch) {
    const Histogram h = given;
    local uint *counters = (local uint *)scratch;
    const uint item = get_local_id(0), mask = (1 << h.copies) - 1;
    for (uint n = item; n < h.slot_count << h.copies; n += GROUP) counters[n] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    // A GPU's group has one unit of work, and a CPU's has several.
    const ulong units = last - first, group = get_group_id(0), groups = get_num_groups(0);
    const uint begin = (first + (GROUP == 1 ? units * group / groups : group)) * h.unit_words;
    const uint end = min((uint)(first + (GROUP == 1 ? units * (group + 1) / groups : group + 1)) * h.unit_words, h.word_count);
    const long row_bytes = 16L * h.row_words + h.last_bytes;
    for (uint base = begin + item; base < end; base += 2 * GROUP) {
        uint4 words[2];
        bool whole[2];
#pragma unroll
        for (int w = 0; w < 2; w++) {
            const uint index = base + w * GROUP, row = quotient(index, h.words);
            whole[w] = false;
            if (index >= end) continue;
            const long start = LOCATE(row).src, at = (start & ~15L) + 16L * (index - row * h.words.value);
            whole[w] = at >= start && at + 16 <= start + row_bytes;
            if (whole[w]) {
                words[w] = *(global const uint4 *)(src + at);
                continue;
            }
#pragma unroll 1
            for (long p = at > start ? at : start; p < at + 16 && p < start + row_bytes; p += SIZE) {
                INCREMENT(counters + (SIZED(slot)(*(global const ELEMENT *)(src + p), &h, tables) << h.copies | (item & mask)));
            }
        }
#pragma unroll
        for (int w = 0; w < 2; w++) {
            if (!whole[w]) continue;
            const uint parts[4] = {words[w].x, words[w].y, words[w].z, words[w].w};
#pragma unroll
            for (int k = 0; k < 16 / SIZE; k++) {
                const ulong shifted = SIZE == 8 ? (ulong)parts[(2 * k + 1) % 4] << 32 | parts[2 * k % 4] : parts[k * SIZE / 4] >> k * SIZE % 4 * 8;
                INCREMENT(counters + (SIZED(slot)((ELEMENT)shifted, &h, tables) << h.copies | ((GROUP == 1 ? k : item) & mask)));
            }
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint slot = item; slot < h.slot_count; slot += GROUP) {
        uint count = 0;
        for (uint copy = 0; copy <= mask; copy++) count += counters[slot << h.copies | ((copy + item) & mask)];
        if (!count) continue;
        const uint bin = SIZE == 1 ? TABLE(uint, h.edges)[slot] : slot - 1;
        if (bin >= h.bins) continue;
        // OpenCL 1.2 has no 64-bit atomics, so whoever makes the low half overflow carries.
        volatile global uint *halves = (volatile global uint *)(dst + dst_start) + 2 * bin;
        if (atomic_add(halves, count) + count < count) atomic_inc(halves + 1);
    }
}
