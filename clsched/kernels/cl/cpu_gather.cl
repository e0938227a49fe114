// Any copy at all, in cache-sized tiles: each destination row is filled in order, from a table of where its elements
// lie in the source. It serves short innermost axes (the channels of an image), reversed rows and strided ones.

#if SIZE == 1
typedef struct {
    uint rows;     // table of (src, dst) offsets
    uint row_count;
    uint columns;  // table of source offsets
    uint column_count;
    uint step_low, step_high;  // the bytes between a destination row's elements
} Gather;
#endif

kernel void SIZED(gather)(ARGUMENTS(Gather tile)) {
    global const long2 *rows = TABLE(long2, tile.rows);
    global const long *columns = TABLE(long, tile.columns);
    const long row_count = tile.row_count, count = tile.column_count, step = upsample(tile.step_high, tile.step_low);
    FOR_EACH_TILE(index) {
        const Place place = LOCATE(index);
        for (long r = 0; r < row_count; r++) {
            global const uchar *from = src0 + place.src[0] + rows[r].x;
            global uchar *to = dst + place.dst + rows[r].y;
#pragma unroll 8
            for (long c = 0; c < count; c++) *(global ELEMENT *)(to + c * step) = *(global const ELEMENT *)(from + columns[c]);
        }
    }
}
