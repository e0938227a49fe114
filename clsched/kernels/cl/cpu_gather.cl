// Any copy at all, in cache-sized tiles: each destination row is filled in order, from a table of where its elements
// lie in the source. It serves short innermost axes (the channels of an image), reversed rows and strided ones.

#if SIZE == 1
typedef struct {
    Grid grid;     // over the tiles
    long rows;     // table of (src, dst) offsets
    long row_count;
    long columns;  // table of source offsets
    long column_count;
    long step;     // the bytes between a destination row's elements
} Gather;
#endif

kernel void SIZED(gather)(ARGUMENTS) {
    global const Gather *tile = TABLE(Gather, tables, tables_start);
    global const long2 *rows = TABLE(long2, tile, tile->rows);
    global const long *columns = TABLE(long, tile, tile->columns);
    const long row_count = tile->row_count, count = tile->column_count, step = tile->step;
    FOR_EACH_TILE(index) {
        const Place place = locate(&tile->grid, index, src_start, dst_start);
        for (long r = 0; r < row_count; r++) {
            global const uchar *from = src + place.src + rows[r].x;
            global uchar *to = dst + place.dst + rows[r].y;
#pragma unroll 8
            for (long c = 0; c < count; c++) *(global ELEMENT *)(to + c * step) = *(global const ELEMENT *)(from + columns[c]);
        }
    }
}
