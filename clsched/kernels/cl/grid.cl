// What every kernel shares: its arguments, and the way from a flat index to a place in its buffers.
//
// No shape is compiled in. A launch is described by two structs, a Grid and the kernel's own, which may hold offsets
// into a buffer of tables. They are passed by value, since a GPU reads arguments at no cost in latency or registers.
// Offsets are in bytes and 64 bits wide. Indices are 32 bits wide: the host cuts larger copies up.

#define PASTE(name, size) name##_##size
#define EXPAND(name, size) PASTE(name, size)
#define SIZED(name) EXPAND(name, VARIANT)  // Files that use it are included once for each size of element.
#ifdef __SPIR__  // Oclgrind 21.10 cannot run what inlining leaves of a function that returns a struct.
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#define UNROLLED _Pragma("unroll")
#define EACH_SOURCE(n) UNROLLED for (int n = 0; n < SOURCES; n++)

// A launch does the units of work from `first` up to `last`, so a window of a copy is the same launch over fewer.
#define ARGUMENTS(own)                                                                    \
    SOURCE_ARGUMENTS, global uchar *restrict dst, long dst_start, global const uchar *restrict tables, \
    uint first, uint last, const Grid grid, const own

#define TABLE(type, offset) ((global const type *)(tables + (offset)))
#define LOCATE_IN(grid, index, start) locate((grid).axes, sizeof (grid).axes / sizeof(Axis), (grid).rank, (grid).more, tables, index, start)
#define LOCATE(index) LOCATE_IN(grid, index, ((Place){SOURCE_STARTS, dst_start}))

// Loads an aligned word. NVIDIA's cards from Ampere on are asked to bring its neighbours into the cache too: another
// work-group will want them shortly, and memory serves 256 bytes at once much faster than in pieces.
static inline uint4 load_ahead(global const uchar *from) {
#if AMPERE
    uint x, y, z, w;
    asm volatile("ld.global.nc.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(from));
    return (uint4)(x, y, z, w);
#else
    return *(global const uint4 *)from;
#endif
}

// Asks for memory that will be loaded soon, which takes no register and so no work-group's place.
INLINE void ask_for(global const uchar *from) {
#if AMPERE
    asm volatile("prefetch.global.L2 [%0];" : : "l"(from));
#endif
}

// Divides any index below 2^31 exactly, with one multiplication.
typedef struct { uint value, reciprocal, shift; } Divisor;

INLINE uint quotient(uint index, Divisor by) {
#if GROUP == 1  // PoCL may not inline its built-in functions.
    return (ulong)index * by.reciprocal >> (31 + by.shift);
#else
    return mul_hi(index << 1, by.reciprocal) >> by.shift;
#endif
}

typedef struct { long src[SOURCES], dst; } Place;

// Step i along an axis is at position min(i * step, limit). The last tile is moved back to end with the axis, and
// rewrites a few bytes with the values that they have, so that all tiles are whole and none checks its bounds.
// An axis with step 0 is listed: its places come from a table, at offset `limit`.
typedef struct {
    Place stride;
    Divisor steps;
    uint step, limit, unused;
} Axis;

// Axes go from the fastest. Those that the struct has no room for are in a table, at offset `more`.
typedef struct { Axis axes[GRID_RANK]; uint rank, more; } Grid;
typedef struct { Axis axes[MINOR_RANK]; uint rank, more; } MinorGrid;

INLINE Place moved(Place place, Place stride, long count) {
    EACH_SOURCE(n) place.src[n] += count * stride.src[n];
    place.dst += count * stride.dst;
    return place;
}

INLINE Place along(const Axis axis, global const uchar *tables, uint *index, Place place) {
    const uint rest = quotient(*index, axis.steps), i = *index - rest * axis.steps.value, position = i * axis.step;
    *index = rest;
    if (!MAY_LIST || axis.step) return moved(place, axis.stride, position < axis.limit ? position : axis.limit);
    return moved(place, TABLE(Place, axis.limit)[i], 1);
}

INLINE Place locate(const Axis *axes, const int held, uint rank, uint more, global const uchar *tables,
                    uint index, Place place) {
    UNROLLED for (int a = 0; a < held; a++) {
        if (a >= rank) return place;
        place = along(axes[a], tables, &index, place);
    }
#pragma unroll 1
    for (uint a = held; a < rank; a++) place = along(TABLE(Axis, more)[a - held], tables, &index, place);
    return place;
}
