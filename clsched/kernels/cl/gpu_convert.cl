// Converts along rows of the destination. A work-item owns aligned words of WIDTH results, in which the wider of the
// two sides has 16 bytes. If the source's row is contiguous too, it comes in whole words that are shifted into place.
// Otherwise, and at a row's ends, it comes element by element.

#ifndef CONVERT_SHARED
#define CONVERT_SHARED
typedef struct {  // The grid is over the rows.
    Conversion conversion;
    Divisor words;  // That a row can touch.
    uint length, count;
    uint step_low, step_high, term_step;  // From one element of a row to the next, in the source and in the terms.
} Convert;
#endif

kernel void SIZED(convert)(ARGUMENTS(Convert row)) {
    const uint start = (first + get_group_id(0)) * (CONVERT_WORDS * GROUP) + get_local_id(0);
    const long step = upsample(row.step_high, row.step_low);
    uint4 low[CONVERT_WORDS], high[CONVERT_WORDS];
    long targets[CONVERT_WORDS];
    uint shifts[CONVERT_WORDS], terms[CONVERT_WORDS];
    int begins[CONVERT_WORDS], ends[CONVERT_WORDS];  // Lanes [begin, end) of the word are inside the row.
#pragma unroll
    for (int w = 0; w < CONVERT_WORDS; w++) {
        const uint index = start + w * GROUP, number = quotient(index, row.words);
        ends[w] = 0;
        if (index >= row.count) continue;
        const Place place = LOCATE(number);
        const int along = WIDTH * (index - number * row.words.value) - (uint)place.dst / SIZE % WIDTH;
        const long from = place.src + along * step;
        targets[w] = place.dst + (long)along * SIZE;
        terms[w] = place.term + along * row.term_step;
        begins[w] = max(-along, 0);
        ends[w] = clamp((int)row.length - along, 0, WIDTH);
        shifts[w] = 0;
        if (step == SOURCE_SIZE && ends[w] - begins[w] == WIDTH) {
            shifts[w] = from & 15;
            low[w] = *(global const uint4 *)(src + (from & ~15L));
            high[w] = shifts[w] + WIDTH * SOURCE_SIZE > 16 ? *(global const uint4 *)(src + (from & ~15L) + 16) : 0;
        } else if (ends[w]) {
            uint parts[4] = {0, 0, 0, 0};
            EACH_LANE(k) {
                const ulong one = *(global const SOURCE_ELEMENT *)(src + from + clamp(k, begins[w], ends[w] - 1) * step);
                parts[k * SOURCE_SIZE / 4] |= (uint)one << k * SOURCE_SIZE % 4 * 8;
                if (SOURCE_SIZE == 8) parts[(2 * k + 1) % 4] = one >> 32;
            }
            low[w] = (uint4)(parts[0], parts[1], parts[2], parts[3]);
        }
    }
#pragma unroll
    for (int w = 0; w < CONVERT_WORDS; w++) {
        if (!ends[w]) continue;
        const uint4 word = shifts[w] ? funnel(low[w], high[w], shifts[w]) : low[w];
#if SOURCE_SIZE == 8
        const LANES(ulong) bits = {as_ulong2(word)};
#else
        const uint parts[4] = {word.x, word.y, word.z, word.w};
        LANES(uint) bits;
        EACH_LANE(k) bits.at[k] = (SOURCE_ELEMENT)(parts[k * SOURCE_SIZE / 4] >> k * SOURCE_SIZE % 4 * 8);
#endif
        LANES(uint) term;
        EACH_LANE(k) term.at[k] = terms[w] + k * row.term_step;
        const LANES(LANE) result = {OWN(convert)(bits.all, &row.conversion, tables, term.all, row.term_step)};
        if (ends[w] - begins[w] == WIDTH) {
            OWN(store_lanes)(dst + targets[w], result.all);
        } else {
            EACH_LANE(k) if (k >= begins[w] && k < ends[w]) ((global ELEMENT *)(dst + targets[w]))[k] = result.at[k];
        }
    }
}
