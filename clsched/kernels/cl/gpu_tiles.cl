// One box-shaped tile for each work-group, through local memory. Both sides use wide, aligned accesses, whatever the
// shape, the alignment, and the signs and sizes of the strides.
//
// Load: each source row of the box is copied as it lies, in aligned 16-byte chunks. Rows are laid out in local memory
// at addresses congruent to their global ones, modulo 16, so an element's local address is a sum of one term per axis.
// Store: a work-item builds aligned words of a destination row, finding each element at rows[row] + columns[column].
// It keeps to one column, whose terms stay in registers for as long as the rows' alignment stays the same.
// Edges: elements before a row's first whole word and after its last are stored one by one. Tiles usually overlap by
// almost a word, so that only the outermost have edges to store.

#if SIZE == 1
typedef struct {
    Grid grid;          // over the tiles; axis 0 is the one along which destination rows go on into the next tile
    Divisor chunks;     // that a source row can touch
    Divisor lanes;      // work-items along a destination row
    long source_rows;   // table of global offset << 16 | local offset
    long chunk_count, source_row_bytes;
    long rows;          // table of the destination rows, likewise
    long row_count, rows_per_pass;
    long columns;       // table of local offsets, as shorts
    long column_count;
    long edges;         // 0: none, 1: at the ends of grid axis 0, 2: in every tile
} Tiles;

inline void load_tile(global const Tiles *restrict tile, global const uchar *restrict src, long start, local uchar *box) {
    const Divisor chunks = tile->chunks;
    const uint count = tile->chunk_count, row_bytes = tile->source_row_bytes;
    global const long *restrict rows = TABLE(long, tile, tile->source_rows);
    for (uint base = get_local_id(0); base < count; base += LOADS * GROUP) {
        uint4 values[LOADS];
        int targets[LOADS];
#pragma unroll
        for (int k = 0; k < LOADS; k++) {
            const uint index = base + k * GROUP;
            targets[k] = -1;
            if (index < count) {
                const uint row = quotient(index, chunks), along = 16 * (index - row * (uint)chunks.value);
                const long entry = rows[row];
                const uint at = ((uint)start & 15) + (ushort)entry;
                if (along < (at & 15) + row_bytes) {
                    values[k] = *(global const uint4 *)(src + ((start + (entry >> 16)) & ~15L) + along);
                    targets[k] = (at & ~15) + along;
                }
            }
        }
#pragma unroll
        for (int k = 0; k < LOADS; k++) {
            if (targets[k] >= 0) *(local uint4 *)(box + targets[k]) = values[k];
        }
    }
}
#endif

// A word is 16 bytes, or 8 for single bytes: sixteen reads for each work-item would conflict in local memory's banks.
#define PER_WORD (SIZE == 1 ? 8 : 16 / SIZE)
#define AT(k) (*(local const ELEMENT *)(row + terms[k]))

inline void SIZED(store_word)(global uchar *to, local const uchar *row, const int *terms) {
#if SIZE == 1
    *(global uint2 *)to = (uint2)(AT(0) | AT(1) << 8 | AT(2) << 16 | (uint)AT(3) << 24,
                                  AT(4) | AT(5) << 8 | AT(6) << 16 | (uint)AT(7) << 24);
#elif SIZE == 2
    *(global uint4 *)to = (uint4)(upsample(AT(1), AT(0)), upsample(AT(3), AT(2)),
                                  upsample(AT(5), AT(4)), upsample(AT(7), AT(6)));
#elif SIZE == 4
    *(global uint4 *)to = (uint4)(AT(0), AT(1), AT(2), AT(3));
#elif SIZE == 8
    *(global ulong2 *)to = (ulong2)(AT(0), AT(1));
#else
    *(global uint4 *)to = AT(0);
#endif
}

kernel void SIZED(tiles)(ARGUMENTS) {
    global const Tiles *restrict tile = TABLE(Tiles, tables, tables_start);
    const uint index = first + get_group_id(0), item = get_local_id(0);
    const Place place = locate(&tile->grid, index, src_start, dst_start);
    load_tile(tile, src, place.src, (local uchar *)scratch);

    local const uchar *box = (local const uchar *)scratch + (place.src & 15);
    global const long *restrict rows = TABLE(long, tile, tile->rows);
    global const short *restrict columns = TABLE(short, tile, tile->columns);
    const uint row_count = tile->row_count, column_count = tile->column_count, pass = tile->rows_per_pass;
    const uint lanes = tile->lanes.value, first_row = quotient(item, tile->lanes);
    barrier(CLK_LOCAL_MEM_FENCE);

    const uint first_column = first_row < pass ? (item - first_row * lanes) * PER_WORD : column_count;
    for (uint column = first_column; column + PER_WORD <= column_count; column += lanes * PER_WORD) {
        int terms[PER_WORD];
        uint terms_head = PER_WORD;
        for (uint r = first_row; r < row_count; r += pass) {
            const long entry = rows[r], start = place.dst + (entry >> 16);
            const uint head = -(uint)start / SIZE % PER_WORD;  // elements before the row's first whole word
            if (head + column + PER_WORD > column_count) continue;
            if (head != terms_head) {
                terms_head = head;
#pragma unroll
                for (int k = 0; k < PER_WORD; k++) terms[k] = (columns + head + column)[k];
            }
            SIZED(store_word)(dst + start + (head + column) * SIZE, box + (ushort)entry, terms);
        }
    }

    if (PER_WORD == 1 || !tile->edges) return;
    const Divisor along = TABLE(Axis, tile, tile->grid.axes)->steps;
    const uint step = index - quotient(index, along) * (uint)along.value;
    const bool heads = tile->edges == 2 || step == 0, tails = tile->edges == 2 || step + 1 == along.value;
    for (uint slot = item; (heads || tails) && slot < row_count * PER_WORD; slot += GROUP) {
        const long entry = rows[slot / PER_WORD], start = place.dst + (entry >> 16);
        const uint head = min(-(uint)start / SIZE % PER_WORD, column_count), k = slot % PER_WORD;
        const uint tail = column_count - (column_count - head) % PER_WORD + k;
        global ELEMENT *to = (global ELEMENT *)(dst + start);
        local const uchar *row = box + (ushort)entry;
        if (heads && k < head) to[k] = *(local const ELEMENT *)(row + columns[k]);
        if (tails && tail < column_count) to[tail] = *(local const ELEMENT *)(row + columns[tail]);
    }
}

#undef PER_WORD
#undef AT
