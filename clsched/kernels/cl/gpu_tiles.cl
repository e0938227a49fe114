// One box-shaped tile for each work-group, through local memory. Both sides use wide, aligned accesses, whatever the
// shape, the alignment, and the signs and sizes of the strides.
//
// Load: each source row of the box is copied as it lies, in aligned 16-byte chunks. Rows are laid out in local memory
// at addresses congruent to their global ones, modulo 16, so an element's local address is a sum of one offset per axis.
// Store: a work-item builds aligned words of a destination row, finding each element at rows[row] + columns[column].
// It keeps to one column, whose offsets stay in registers for as long as the rows' alignment stays the same.
// Edges: memory is written in sectors of 32 bytes, and one that two tiles share costs several whole ones. So where rows
// are unaligned, a tile loads a little of the next one along them, and writes from one sector's start to another's.
// Only the outermost tiles then have elements outside whole words, which they store one by one.
//
// With a FORMULA, the box holds the elements of source number LEAD. Those of the others are loaded as a word is built.

#ifndef TILES_SHARED
#define TILES_SHARED
typedef struct {
#ifdef FORMULA
    ScalarPlaces scalars;
    uint other_rows, other_columns;  // For the other sources: a table of Places like `rows`, and one like `columns` each.
    uint varies;                     // Whether the second is there.
#endif
    uint chunks, chunk_count;    // table of global offset << 16 | local offset, of one byte in each source chunk
    uint rows, row_count;        // table of the destination rows, likewise; one more pass of it can be read
    uint columns, column_count;  // table of local offsets, as shorts: PER_WORD copies, each starting one column later
    uint columns_pitch, own_columns;  // own: those before the next tile's first
    Divisor lanes;               // work-items along a destination row
    uint rows_per_pass;
    uint edges;                  // 0: none, 1: in the first and last tile along a row, 2: in every tile
    Divisor faster, along;       // the tiles of the grid's axes before the one that rows go along, and of that one
} Tiles;

static inline void load_tile(global const long *restrict chunks, uint count, global const uchar *restrict src, long start,
                      local uint4 *box) {
    for (uint base = get_local_id(0); base < count; base += LOADS * GROUP) {
        long entries[LOADS];
        uint4 values[LOADS];
#define EACH_LOAD _Pragma("unroll") for (int k = 0; k < LOADS; k++) if (base + k * GROUP < count)
        EACH_LOAD entries[k] = (chunks + base)[k * GROUP];
        EACH_LOAD values[k] = load_ahead(src + ((start + (entries[k] >> 16)) & ~15L));
        EACH_LOAD box[(((uint)start & 15) + (ushort)entries[k]) / 16] = values[k];
    }
}
#endif

// A word is 16 bytes, or 8 for single bytes: sixteen reads for each work-item would conflict in local memory's banks.
#if SIZE <= 2
#define PER_WORD 8
#elif SIZE == 4
#define PER_WORD 4
#elif SIZE == 8
#define PER_WORD 2
#else
#define PER_WORD 1
#endif
#define PER_SECTOR (32 / SIZE)
#define AT(k) (*(local const ELEMENT *)(row + offsets[k]))

static inline void SIZED(load_offsets)(int *offsets, global const short *restrict columns) {
#if PER_WORD == 8
    vstore8(convert_int8(*(global const short8 *)columns), 0, offsets);
#elif PER_WORD == 4
    vstore4(convert_int4(*(global const short4 *)columns), 0, offsets);
#elif PER_WORD == 2
    vstore2(convert_int2(*(global const short2 *)columns), 0, offsets);
#else
    offsets[0] = columns[0];
#endif
}

#ifdef FORMULA
#define ROW_PLACE(r) (SOURCES > 1 ? moved(place, TABLE(Place, tile.other_rows)[r], 1) : place)
#define STORE_WORD(to, row, r, column) map_tile_word(to, row, offsets, sources, tables, &tile, scalars, ROW_PLACE(r), column)
#define STORE_ONE(to, row, r, column) \
    to = map_one(row + columns[column], sources, tables, &tile, scalars, ROW_PLACE(r), column, tile.varies)

#define OFFSET(n, column) (varies ? TABLE(long, tile->other_columns)[n * PER_WORD * tile->columns_pitch + column] : 0)
#define OPERAND(n, type, from, column) \
    (n == LEAD ? *(local const type *)(from) : *(global const type *)(sources[n] + place.src[n] + OFFSET(n, column)))

INLINE RESULT map_one(local const uchar *from, global const uchar **sources, global const uchar *tables,
                      const Tiles *tile, const Scalars scalars, Place place, uint column, bool varies) {
#define BITS(n, type) OPERAND(n, type, from, column)
    return FORMULA(BITS).first;
#undef BITS
}

INLINE void map_tile_word(global uchar *to, local const uchar *row, const int *offsets, global const uchar **sources,
                          global const uchar *tables, const Tiles *tile, const Scalars scalars, Place place,
                          uint column) {
    Values x[PER_WORD];
#define BITS(n, type) OPERAND(n, type, row + offsets[k], column + k)
    // OPERAND reads `varies`. Where that is a constant, the other operands are loaded once for the whole word.
    if (SOURCES > 1 && (tile->varies || !IS_LIGHT)) {
        const bool varies = tile->varies;
        EVALUATE(x, PER_WORD, BITS)
    } else {
        const bool varies = false;
        EVALUATE(x, PER_WORD, BITS)
    }
#undef BITS
    store_results(to, x, PER_WORD);
}
#else
#define STORE_WORD(to, row, r, column) SIZED(store_word)(to, row, offsets)
#define STORE_ONE(to, row, r, column) to = *(local const ELEMENT *)(row + columns[column])

static inline void SIZED(store_word)(global uchar *to, local const uchar *row, const int *offsets) {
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
#endif

kernel void SIZED(tiles)(ARGUMENTS(Tiles tile), local uint4 *scratch) {
#ifdef FORMULA
    BEGIN(tile);
#else
    global const uchar *sources[] = SOURCE_POINTERS;
#endif
    const uint index = first + get_group_id(0), item = get_local_id(0);
    const Place place = LOCATE(index);
    load_tile(TABLE(long, tile.chunks), tile.chunk_count, sources[LEAD], place.src[LEAD], scratch);

    local const uchar *box = (local const uchar *)scratch + (place.src[LEAD] & 15);
    global const long *restrict rows = TABLE(long, tile.rows);
    global const short *restrict columns = TABLE(short, tile.columns);
    const uint lanes = tile.lanes.value, first_row = quotient(item, tile.lanes), pass = tile.rows_per_pass;
    const uint first_column = first_row < pass ? (item - first_row * lanes) * PER_WORD : INT_MAX;
    const long first_entry = rows[min(first_row, pass)];
    const uint slower = quotient(index, tile.faster), step = slower - quotient(slower, tile.along) * tile.along.value;
    const bool heads = tile.edges == 2 || (tile.edges && step == 0);
    const bool tails = tile.edges == 2 || (tile.edges && step + 1 == tile.along.value);
    const uint head_mask = heads || !tile.edges ? PER_WORD - 1 : PER_SECTOR - 1;
    const uint span = heads || tails ? tile.column_count : (tile.own_columns + head_mask) & ~head_mask;
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint column = first_column; column + PER_WORD <= span; column += lanes * PER_WORD) {
        int offsets[PER_WORD];
        uint offsets_head = PER_SECTOR;
        long next = first_entry;
#pragma unroll 1
        for (uint r = first_row; r < tile.row_count; r += pass) {
            const long entry = next, start = place.dst + (entry >> 16);
            next = rows[r + pass];
            // The elements from the row's start to the next word or sector, and to the end of what this tile writes.
            const uint ahead = -(uint)start / SIZE, head = ahead & head_mask;
            const uint end = tails || !tile.edges ? tile.column_count
                                                  : tile.own_columns + (ahead - tile.own_columns) % PER_SECTOR;
            if (head + column + PER_WORD > end) continue;
            const uint first_offset = head % PER_WORD * tile.columns_pitch + (head & -PER_WORD) + column;
            if (head != offsets_head) {
                SIZED(load_offsets)(offsets, columns + first_offset);
                offsets_head = head;
            }
            STORE_WORD(dst + start + (head + column) * SIZE, box + (ushort)entry, r, first_offset);
        }
    }

    if (PER_WORD == 1 || !(heads || tails)) return;
#pragma unroll 1
    for (uint slot = item; slot < tile.row_count * PER_WORD; slot += GROUP) {
        const long entry = rows[slot / PER_WORD], start = place.dst + (entry >> 16);
        const uint head = min(-(uint)start / SIZE % PER_WORD, tile.column_count), k = slot % PER_WORD;
        const uint tail = tile.column_count - (tile.column_count - head) % PER_WORD + k;
        global ELEMENT *to = (global ELEMENT *)(dst + start);
        local const uchar *row = box + (ushort)entry;
        if (heads && k < head) STORE_ONE(to[k], row, slot / PER_WORD, k);
        if (tails && tail < tile.column_count) STORE_ONE(to[tail], row, slot / PER_WORD, tail);
    }
}

#undef PER_WORD
#undef PER_SECTOR
#undef AT
#undef STORE_WORD
#undef STORE_ONE
