// Rows that are contiguous on both sides, copied a cache line at a time. A work-group is one work-item, which takes a
// run of neighbouring tiles; a tile is a table of rows. Large results are written with streaming stores, which spare
// the read that a cache makes before it lets a line be written.

// On some processors PoCL 3.0 does not inline the built-in functions, and each min() would be a call.
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
typedef uint16 __attribute__((aligned(1))) LooseLine;
typedef uchar16 __attribute__((aligned(1))) LooseWord;
#define LOAD_LINE(space, from) (*(space const LooseLine *)(from))
#define LOAD_WORD(from) (*(global const LooseWord *)(from))
#define STORE_WORD(space, to, word) (*(space LooseWord *)(to) = (word))
#define MOVE_WORD(space, to, from) STORE_WORD(global, to, *(space const LooseWord *)(from))
#define STREAM_LINE(to, line) __builtin_nontemporal_store(line, (global uint16 *)(to))
#define PREFETCH(from) __builtin_prefetch((const void *)(size_t)(from), 0, 2)
#else
#define LOAD_LINE(space, from) (uint16)(as_uint4(vload16(0, from)), as_uint4(vload16(1, from)), \
                                        as_uint4(vload16(2, from)), as_uint4(vload16(3, from)))
#define LOAD_WORD(from) vload16(0, from)
#define STORE_WORD(space, to, word) vstore16(word, 0, to)
#define MOVE_WORD(space, to, from) vstore16(vload16(0, from), 0, to)
#define STREAM_LINE(to, line) (*(global uint16 *)(to) = (line))
#define PREFETCH(from)
#endif

#if defined(__clang__) && defined(__x86_64__)
#define FINISH_STREAMING() __builtin_ia32_sfence()
#else
#define FINISH_STREAMING() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif

#define FOR_EACH_TILE(index)                                                                     \
    for (uint index = first + (ulong)(last - first) * get_group_id(0) / get_num_groups(0),       \
              end = first + (ulong)(last - first) * (get_group_id(0) + 1) / get_num_groups(0);   \
         index < end; index++)

// Copies a row of 16 bytes or more. OpenCL C 1.2 has no generic address space, so there is one function for each.
#define DEFINE_COPY_ROW(space)                                                                                \
    static inline void copy_words_from_##space(global uchar *to, space const uchar *from, int begin, int end) {      \
        for (int at = begin; at < end; at += 16) {                                                            \
            const int word = MAX(MIN(at, end - 16), 0);                                                       \
            MOVE_WORD(space, to + word, from + word);                                                         \
        }                                                                                                     \
    }                                                                                                         \
    static inline void copy_row_from_##space(global uchar *to, space const uchar *from, int bytes, bool streaming) { \
        int at = MIN((int)(-(size_t)to & 63), bytes);                                                         \
        copy_words_from_##space(to, from, 0, at);                                                             \
        for (; at + 64 <= bytes; at += 64) {                                                                  \
            const uint16 line = LOAD_LINE(space, from + at);                                                  \
            if (streaming) STREAM_LINE(to + at, line);                                                        \
            else *(global uint16 *)(to + at) = line;                                                          \
        }                                                                                                     \
        copy_words_from_##space(to, from, at, bytes);                                                         \
    }
DEFINE_COPY_ROW(global)
DEFINE_COPY_ROW(local)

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
            global const uchar *soon = src + place.src + rows[MIN(r + ahead, count - 1)].x;
            for (int at = 0; at < MIN(bytes, 1024); at += 64) PREFETCH(soon + at);
            if (copy.streaming) copy_row_from_global(dst + place.dst + rows[r].y, src + place.src + rows[r].x, bytes, true);
            else copy_row_from_global(dst + place.dst + rows[r].y, src + place.src + rows[r].x, bytes, false);
        }
    }
    FINISH_STREAMING();
}
