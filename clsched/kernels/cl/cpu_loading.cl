// Loading 16 elements of a source as one vector. A CPU foresees the branches, so the kind of access is an argument,
// and one kernel serves every layout.

#define ROLLED _Pragma("clang loop vectorize(disable) unroll(disable)")  // It is rare, and would be slow to build.

// Only the first `count` elements need exist, and nothing is read at or after `limit`.
#define LOADER(type)                                                                                             \
    INLINE type##16 load_##type(global const uchar *src, long at, uint access, global const long *offsets,       \
                                int count, long limit) {                                                         \
        type##16 loaded;                                                                                         \
        if (access == DENSE && (limit == LONG_MAX || at + (long)sizeof loaded <= limit)) {                       \
            MOVE((uchar *)&loaded, src + at, sizeof loaded);                                                     \
            return loaded;                                                                                       \
        }                                                                                                        \
        if (count <= 0) return 0;                                                                                \
        if (access == SAME) return *(global const type *)(src + at);                                             \
        if (access == LISTED && count >= 16) {                                                                   \
            UNROLLED for (int k = 0; k < 16; k++) ((type *)&loaded)[k] = *(global const type *)(src + at + offsets[k]); \
            return loaded;                                                                                       \
        }                                                                                                        \
        type some[16] = {0};                                                                                     \
        ROLLED for (long k = 0; k < MIN(count, 16); k++) {                                                       \
            some[k] = *(global const type *)(src + at + (access == DENSE ? k * (long)sizeof(type) : offsets[k])); \
        }                                                                                                        \
        MOVE((uchar *)&loaded, (const uchar *)some, sizeof loaded);                                              \
        return loaded;                                                                                           \
    }

LOADER(uchar)
LOADER(ushort)
LOADER(uint)
LOADER(ulong)

INLINE uint16 positions(long at, global const long *offsets) {
    long16 loaded;
    MOVE((uchar *)&loaded, (global const uchar *)offsets, sizeof loaded);
    return (uint)at + TO(uint, loaded);
}
