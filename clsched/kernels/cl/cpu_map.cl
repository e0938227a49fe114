// A formula in cache-sized tiles, 16 elements of a destination row at a time.

typedef struct {
    ScalarPlaces scalars;
    long step;              // The bytes between a destination row's elements.
    uint rows, row_count;   // Table of Places.
    uint columns, length;   // Table of each source's offsets along a row, with 16 entries or more for each.
    uint access[SOURCES];
} Map;

KERNEL map(ARGUMENTS(Map given)) {
    BEGIN(given);
    const Map tile = given;
    const long length = tile.length, pitch = length < WIDTH ? WIDTH : length;
    const bool whole = tile.step == sizeof(RESULT) && length >= WIDTH;
    FOR_EACH_TILE(index) {
        const Place corner = LOCATE(index);
        for (uint r = 0; r < tile.row_count; r++) {
            const Place place = moved(corner, TABLE(Place, tile.rows)[r], 1);
            for (long next = 0; next < length; next += WIDTH) {
                const long c = MIN(next, pitch - WIDTH);  // The last vector ends with the row.
#define BITS(n, type)                                                                                \
    load_##type(sources[n], place.src[n] + (tile.access[n] == DENSE ? c * SIZE_OF(n) : 0), tile.access[n], \
                TABLE(long, tile.columns) + n * pitch + c, WIDTH, LONG_MAX)
                const V(RESULT) results = TO(RESULT, FORMULA(BITS).first);
#undef BITS
                global uchar *to = dst + place.dst + c * tile.step;
                if (whole) {
                    MOVE(to, (const uchar *)&results, sizeof results);
                } else {
                    const V(RESULT) each = results;
                    ROLLED for (long k = 0; k < MIN(length, WIDTH); k++) *(global RESULT *)(to + k * tile.step) = LANE(RESULT, each, k);
                }
            }
        }
    }
}
