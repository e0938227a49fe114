// Converts along rows of the destination. A work-item owns an aligned word of WIDTH results, in which the wider of the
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
    const uint index = (first + get_group_id(0)) * GROUP + get_local_id(0), number = quotient(index, row.words);
    if (index >= row.count) return;
    const Place place = LOCATE(number);
    const int along = WIDTH * (index - number * row.words.value) - (uint)place.dst / SIZE % WIDTH;
    // Lanes [begin, end) of the word are inside the row.
    const int begin = max(-along, 0), end = clamp((int)row.length - along, 0, WIDTH);
    if (!end) return;
    const long step = upsample(row.step_high, row.step_low), from = place.src + along * step;
    uint4 word;
    if (step == SOURCE_SIZE && end - begin == WIDTH) {
        const uint shift = from & 15;
        global const uint4 *aligned = (global const uint4 *)(src + (from & ~15L));
        const uint4 low = aligned[0], high = shift + WIDTH * SOURCE_SIZE > 16 ? aligned[1] : 0;
        word = shift ? funnel(low, high, shift) : low;
    } else {
        uint parts[4] = {0, 0, 0, 0};
        EACH_LANE(k) {
            const ulong one = *(global const SOURCE_ELEMENT *)(src + from + clamp(k, begin, end - 1) * step);
            parts[k * SOURCE_SIZE / 4] |= (uint)one << k * SOURCE_SIZE % 4 * 8;
            if (SOURCE_SIZE == 8) parts[(2 * k + 1) % 4] = one >> 32;
        }
        word = (uint4)(parts[0], parts[1], parts[2], parts[3]);
    }
#if SOURCE_SIZE == 8
    const LANES(ulong) bits = {as_ulong2(word)};
#else
    const uint parts[4] = {word.x, word.y, word.z, word.w};
    LANES(uint) bits;
    EACH_LANE(k) bits.at[k] = (SOURCE_ELEMENT)(parts[k * SOURCE_SIZE / 4] >> k * SOURCE_SIZE % 4 * 8);
#endif
    LANES(uint) term;
    EACH_LANE(k) term.at[k] = (uint)place.term + (along + k) * row.term_step;
    const LANES(LANE) result = {OWN(convert)(bits.all, &row.conversion, tables, term.all, row.term_step)};
    global uchar *to = dst + place.dst + (long)along * SIZE;
    if (end - begin == WIDTH) {
        OWN(store_lanes)(to, result.all);
    } else {
        EACH_LANE(k) if (k >= begin && k < end) ((global ELEMENT *)to)[k] = result.at[k];
    }
}
