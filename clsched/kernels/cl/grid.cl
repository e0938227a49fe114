// What every kernel shares: its arguments, and the way from a flat index to a place in the two buffers.
//
// No shape is compiled in. A launch is described by two structs, a Grid and the kernel's own, which may hold offsets
// into a buffer of tables. They are passed by value, since a GPU reads arguments at no cost in latency or registers.
// Offsets are in bytes and 64 bits wide. Indices are 32 bits wide: the host cuts larger copies up.

#define PASTE(name, size) name##_##size
#define EXPAND(name, size) PASTE(name, size)
#define SIZED(name) EXPAND(name, VARIANT)  // Files that use it are included once for each size of element.

// A launch does the units of work from `first` up to `last`, so a window of a copy is the same launch over fewer.
#define ARGUMENTS(own)                                                                            \
    global const uchar *restrict src, long src_start, global uchar *restrict dst, long dst_start, \
    global const uchar *restrict tables, uint first, uint last, const Grid grid, const own

#define TABLE(type, offset) ((global const type *)(tables + (offset)))
#define LOCATE(index) locate(&grid, tables, index, src_start, dst_start)

// Divides any index below 2^31 exactly, with one multiplication.
typedef struct { uint value, reciprocal, shift; } Divisor;

static inline uint quotient(uint index, Divisor by) {
#if GROUP == 1  // PoCL may not inline its built-in functions.
    return (ulong)index * by.reciprocal >> (31 + by.shift);
#else
    return mul_hi(index << 1, by.reciprocal) >> by.shift;
#endif
}

// Step i along an axis is at position min(i * step, limit). The last tile is moved back to end with the axis, and
// rewrites a few bytes with the values that they have, so that all tiles are whole and none checks its bounds.
// An axis with step 0 is listed: its places come from a table of (src, dst) pairs, at offset `limit`.
// If a conversion's terms vary, a place also has the number of its terms. A listed axis then has a table of those, at
// offset `term_stride`.
typedef struct {
    long src_stride, dst_stride;
    Divisor steps;
    uint step, limit, term_stride;
} Axis;

typedef struct {
    Axis axes[GRID_RANK];  // fastest first
    uint rank, first_term;
} Grid;

typedef struct { long src, dst; uint term; } Place;

static inline Place locate(const Grid *grid, global const uchar *restrict tables, uint index, long src_start, long dst_start) {
    Place place = {src_start, dst_start, grid->first_term};
#pragma unroll
    for (int a = 0; a < GRID_RANK; a++) {
        if (a >= grid->rank) break;
        const Axis axis = grid->axes[a];
        const uint rest = quotient(index, axis.steps), i = index - rest * axis.steps.value;
        if (axis.step) {
            const long position = min(i * axis.step, axis.limit);
            place.src += position * axis.src_stride;
            place.dst += position * axis.dst_stride;
            place.term += (uint)position * axis.term_stride;
        } else {
            const long2 origin = TABLE(long2, axis.limit)[i];
            place.src += origin.x;
            place.dst += origin.y;
            if (axis.term_stride) place.term += TABLE(uint, axis.term_stride)[i];
        }
        index = rest;
    }
    return place;
}
