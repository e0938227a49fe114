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

#define EVERY_LANE ((1u << WIDTH) - 1)
#if GROUP == 1
#define INCREMENT(counter) (*(counter))++
#else
#define INCREMENT(counter) atomic_inc(counter)
#endif
#endif

// Gives the estimated slots, and in `errors` how far each estimate is from that whole number.
INLINE V(uint) SIZED(estimate)(V(LANE) bits, const Histogram *h, V(float) *errors) {
#if SIZE == 1
    *errors = 0;
    return bits;
#else
#if SIZE == 2
    const V(float) x = WIDE(decode)(bits, &h->from, SIZE);
#elif SIZE == 4
    const V(float) x = h->from.kind == SIGNED ? TO(float, AS(int, bits)) : h->from.kind == UNSIGNED ? TO(float, bits) : AS(float, bits);
#else
    V(float) x = h->from.kind == SIGNED ? TO(float, AS(long, bits)) : TO(float, bits);
#if FLOAT64
    if (h->from.kind == PLAIN_FLOAT) x = TO(float, AS(double, bits));
#endif
#endif
#if GROUP > 1  // The margin allows for either rounding.
    const V(float) unbounded = fma(x - h->low, ALL(float, h->scale), ALL(float, h->offset));
#else
    const V(float) unbounded = (x - h->low) * h->scale + h->offset;
#endif
    const V(float) estimate = CLAMP(unbounded, ALL(float, 0), ALL(float, h->edge_count)), shifted = estimate + 0x1p23f;
    *errors = estimate - (shifted - 0x1p23f);
    return AS(uint, shifted) & 0xFFFFu;
#endif
}

INLINE bool SIZED(is_sure)(float error, const Histogram *h) {
    return SIZE == 1 || as_float(as_uint(error) & 0x7FFFFFFF) <= h->margin;
}

static inline uint SIZED(exact_slot)(LANE bits, uint slot, float error, const Histogram *h, global const uchar *tables) {
    const LANE sign = (LANE)1 << (8 * SIZE - 1);
    const LANE key = h->from.kind == UNSIGNED ? bits : h->from.kind > SIGNED && bits & sign ? bits ^ (2 * sign - 1) : bits ^ sign;
    uint low = h->margin < 0 ? 0 : slot - (error < 0), high = h->margin < 0 ? h->edge_count : low + 1;
    while (low < high) {
        const uint middle = (low + high) / 2;
        if (middle < h->edge_count && key >= TABLE(LANE, h->edges)[middle]) low = middle + 1;
        else high = middle;
    }
    return low;
}

kernel void SIZED(histogram)(ARGUMENTS(Histogram given), local uint4 *scratch) {
    const Histogram h = given;
    local uint *counters = (local uint *)scratch;
    const uint item = get_local_id(0), mask = (1 << h.copies) - 1, pitch = 4 << h.copies;
    for (uint n = item; n < h.slot_count << h.copies; n += GROUP) counters[n] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    // A GPU's group has one unit of work, and a CPU's has several.
    const ulong units = last - first, group = get_group_id(0), groups = get_num_groups(0);
    const uint begin = (first + (GROUP == 1 ? units * group / groups : group)) * h.unit_words;
    const uint end = min((uint)(first + (GROUP == 1 ? units * (group + 1) / groups : group + 1)) * h.unit_words, h.word_count);
    const long row_bytes = 16L * h.row_words + h.last_bytes;
    for (uint base = begin + item; base < end; base += 2 * GROUP) {
        uint4 words[2];
        uint lanes[2];  // A bit for each element of the word that is inside the row.
#pragma unroll
        for (int w = 0; w < 2; w++) {
            const uint index = base + w * GROUP, row = quotient(index, h.words);
            lanes[w] = 0;
            if (index >= end) continue;
            const long start = LOCATE(row).src, at = (start & ~15L) + 16L * (index - row * h.words.value);
            const long before = start - at, until = before + row_bytes;
            if (before <= 0 && until >= 16) lanes[w] = EVERY_LANE;
            else if (until > 0) lanes[w] = ((1 << (until < 16 ? until : 16) / SIZE) - 1) & ~0u << (before > 0 ? before : 0) / SIZE;
            if (lanes[w]) words[w] = *(global const uint4 *)(src + at);
        }
#pragma unroll
        for (int w = 0; w < 2; w++) {
            if (!lanes[w]) continue;
            const uint parts[4] = {words[w].x, words[w].y, words[w].z, words[w].w};
            LANES(LANE) bits;
            EACH_LANE(k) {
                const ulong shifted = SIZE == 8 ? (ulong)parts[(2 * k + 1) % 4] << 32 | parts[2 * k % 4] : parts[k * SIZE / 4] >> k * SIZE % 4 * 8;
                bits.at[k] = (ELEMENT)shifted;
            }
            LANES(float) errors;
            const LANES(uint) slots = {SIZED(estimate)(bits.all, &h, &errors.all)};
            bool sure = lanes[w] == EVERY_LANE;
            if (h.margin < 0.5f) {  // Otherwise no value is near an edge, as with most integers.
                EACH_LANE(k) sure &= SIZED(is_sure)(errors.at[k], &h);
            }
#define COUNT(slot) INCREMENT((local uint *)((local uchar *)(counters + ((GROUP == 1 ? k : item) & mask)) + (slot) * pitch))
            if (sure) {
                EACH_LANE(k) COUNT(slots.at[k]);
                continue;
            }
            EACH_LANE(k) {
                if (!(lanes[w] >> k & 1)) continue;
                const uint slot = slots.at[k];
                COUNT(SIZED(is_sure)(errors.at[k], &h) ? slot : SIZED(exact_slot)(bits.at[k], slot, errors.at[k], &h, tables));
            }
#undef COUNT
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
