// Rows that are contiguous on both sides, copied a cache line at a time. A tile is a table of rows. Large results are
// written with streaming stores, which spare the read that a cache makes before it lets a line be written.

// OpenCL C 1.2 has no generic address space, so there is one copy of these for each.
// No line gets both kinds of store, which would cost as much as many lines. Nor does a branch choose between the two
// for the same line: LLVM merges its arms into the plain store.
#define DEFINE_COPY_ROW(space)                                                                                        \
    static inline void copy_bytes_from_##space(global uchar *to, space const uchar *from, long at, long end) {        \
        for (; at + 16 <= end; at += 16) MOVE(to + at, from + at, 16);                                                \
        if (at == end) return;                                                                                        \
        _Pragma("unroll") for (int part = 8; part; part /= 2) {                                                       \
            if ((end - at) & part) { MOVE(to + at, from + at, part); at += part; }                                    \
        }                                                                                                             \
    }                                                                                                                 \
    static inline void copy_row_from_##space(global uchar *to, space const uchar *from, long bytes, bool streaming) { \
        long at = streaming ? MIN((long)(-(size_t)to & 63), bytes) : bytes;                                           \
        copy_bytes_from_##space(to, from, 0, at);                                                                     \
        for (; at + 64 <= bytes; at += 64) STREAM_LINE(to + at, LOAD_LINE(space, from + at));                         \
        copy_bytes_from_##space(to, from, at, bytes);                                                                 \
    }
DEFINE_COPY_ROW(global)
DEFINE_COPY_ROW(local)

// The lines that a destination row shares with others cannot be streamed, and would hold up the stores behind them.
static inline void prefetch_ends(global const uchar *row, long bytes) {
    if ((size_t)row & 63) PREFETCH(row);
    if ((size_t)(row + bytes) & 63) PREFETCH(row + bytes);
}

typedef struct {
    uint rows;  // table of (src, dst) offsets
    uint row_count, row_bytes, streaming;
} Rows;

kernel void rows(ARGUMENTS(Rows copy)) {
    global const long2 *rows = TABLE(long2, copy.rows);
    const int count = copy.row_count, bytes = copy.row_bytes, ahead = 1 + 1024 / bytes;
    FOR_EACH_TILE(index) {
        const Place place = LOCATE(index);
        for (int r = 0; r < count; r++) {
            const long2 soon = rows[MIN(r + ahead, count - 1)];
            for (int at = 0; at < MIN(bytes, 1024); at += 64) PREFETCH(src0 + place.src[0] + soon.x + at);
            prefetch_ends(dst + place.dst + soon.y, bytes);
            copy_row_from_global(dst + place.dst + rows[r].y, src0 + place.src[0] + rows[r].x, bytes, copy.streaming);
        }
    }
    FINISH_STREAMING();
}
