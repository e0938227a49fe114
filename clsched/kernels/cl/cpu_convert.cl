// Converts in cache-sized tiles, 16 elements of a destination row at a time. They are loaded together if they lie
// together, and are otherwise gathered by a table, as cpu_gather.cl does.

#ifndef CONVERT_SHARED
#define CONVERT_SHARED
typedef struct {
    Conversion conversion;
    uint rows, row_terms, row_count;        // Tables of (src, dst) offsets, and of the terms' numbers.
    uint columns, column_terms, length;     // Tables of source offsets and of terms, with 16 entries or more.
    uint contiguous, vary;                  // Whether a row is so in the source, and whether its terms differ.
    uint step_low, step_high;               // The bytes between a destination row's elements.
} Convert;
#endif

kernel void SIZED(convert)(ARGUMENTS(Convert tile)) {
    global const long2 *rows = TABLE(long2, tile.rows);
    global const long *columns = TABLE(long, tile.columns);
    const long length = tile.length, step = (long)tile.step_high << 32 | tile.step_low;
    const Conversion conversion = tile.conversion;
    FOR_EACH_TILE(index) {
        const Place place = LOCATE(index);
        for (uint r = 0; r < tile.row_count; r++) {
            global const uchar *from = src + place.src + rows[r].x;
            global uchar *to = dst + place.dst + rows[r].y;
            const uint row_term = place.term + TABLE(uint, tile.row_terms)[r];
            for (long next = 0; next < length; next += WIDTH) {
                const long c = length < WIDTH ? 0 : MIN(next, length - WIDTH);  // The last vector ends with the row.
                LANES(SOURCE_LANE) bits;
                if (tile.contiguous) {
                    V(SOURCE_ELEMENT) loaded;
                    MOVE((uchar *)&loaded, from + c * SOURCE_SIZE, WIDTH * SOURCE_SIZE);
                    bits.all = TO(SOURCE_LANE, loaded);
                } else {
                    EACH_LANE(k) bits.at[k] = *(global const SOURCE_ELEMENT *)(from + columns[c + k]);
                }
                V(uint) term = 0;
                if (tile.vary) MOVE((uchar *)&term, tables + tile.column_terms + 4 * c, 4 * WIDTH);
                const V(LANE) converted = OWN(convert)(bits.all, &conversion, tables, term + row_term, tile.vary);
                const V(ELEMENT) result = TO(ELEMENT, converted);
                if (step == SIZE && length >= WIDTH) {
                    MOVE(to + c * SIZE, (const uchar *)&result, WIDTH * SIZE);
                } else {
                    const LANES(ELEMENT) lanes = {result};
                    for (long k = 0; k < MIN(length, WIDTH); k++) *(global ELEMENT *)(to + (c + k) * step) = lanes.at[k];
                }
            }
        }
    }
}
