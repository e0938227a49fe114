// Rows whose every 16 bytes come from a few 16-byte windows of the source: the channels of an image, a reversed row,
// every second element. Each window is loaded, has its bytes shuffled into place, and is merged with the others.

#ifdef __SSSE3__
typedef char SseBytes __attribute__((vector_size(16)));
#define PICK(window, mask) \
    as_uchar16(__builtin_ia32_pshufb128(__builtin_astype(window, SseBytes), __builtin_astype(mask, SseBytes)))
#else
#define PICK(window, mask) select(shuffle(window, mask), (uchar16)0, mask)  // a mask byte of 128 gives 0
#endif

typedef struct {
    uint rows, row_count;  // table of (src, dst) offsets
    uint row_bytes;        // the last word ends with the row
    uint windows;          // for each word
    uint starts, masks;    // tables with an entry for each window of each word
} Shuffles;

static inline void shuffle_row(global uchar *to, global const uchar *from, global const uchar *later, int bytes,
                               global const long *starts, global const uchar16 *masks, const int windows) {
    for (int at = 0; at < bytes; at += 16, starts += windows, masks += windows) {
        uchar16 word = 0;
        PREFETCH(later + starts[at / 16 % windows]);
#pragma unroll
        for (int w = 0; w < windows; w++) word |= PICK(LOAD_WORD(from + starts[w]), masks[w]);
        STORE_WORD(global, to + MIN(at, bytes - 16), word);
    }
}

kernel void shuffles(ARGUMENTS(Shuffles tile)) {
    global const long2 *rows = TABLE(long2, tile.rows);
    FOR_EACH_TILE(index) {
        const Place place = LOCATE(index), next = LOCATE(index + 1);
        for (uint r = 0; r < tile.row_count; r++) {
#define SHUFFLE_ROW(windows)                                                                                   \
    shuffle_row(dst + place.dst + rows[r].y, src0 + place.src[0] + rows[r].x, src0 + next.src[0] + rows[r].x,          \
                tile.row_bytes, TABLE(long, tile.starts), TABLE(uchar16, tile.masks), windows)
            if (tile.windows == 1) SHUFFLE_ROW(1);
            else if (tile.windows == 2) SHUFFLE_ROW(2);
            else if (tile.windows == 3) SHUFFLE_ROW(3);
            else SHUFFLE_ROW(4);
        }
    }
}
