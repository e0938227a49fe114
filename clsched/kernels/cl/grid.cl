// What every kernel shares: its arguments, and the way from a flat index to a place in the two buffers.
//
// No shape is compiled in. A launch is described by a block of tables, which starts with a Grid and goes on with what
// its kernel needs. Offsets are in bytes and 64 bits wide. Indices are 32 bits wide: the host cuts larger copies up.

#define PASTE(name, size) name##_##size
#define EXPAND(name, size) PASTE(name, size)
#define SIZED(name) EXPAND(name, SIZE)  // files that use it are included once for each element size

// A launch does the units of work from `first` up to `last`, so a window of a copy is the same launch over fewer.
#define ARGUMENTS                                                                                        \
    global const uchar *restrict src, long src_start, global uchar *restrict dst, long dst_start,        \
    global const uchar *restrict tables, uint tables_start, uint first, uint last, local uint4 *scratch

#define TABLE(type, block, offset) ((global const type *)((global const uchar *)(block) + (offset)))

// reciprocal = 2^63 / value + 1, which divides any index below 2^31 exactly with two multiplications.
typedef struct __attribute__((aligned(16))) { ulong value, reciprocal; } Divisor;

inline uint quotient(uint index, Divisor by) {
    const ulong twice = index << 1;
    return ((by.reciprocal >> 32) * twice + ((uint)by.reciprocal * twice >> 32)) >> 32;
}

// Step i along an axis is at position min(i * step, limit). The last tile is moved back to end with the axis, and
// rewrites a few bytes with the values that they have, so that all tiles are whole and none checks its bounds.
// An axis with step 0 is listed: its places come from a table of (src, dst) pairs, at offset `limit`.
typedef struct __attribute__((aligned(16))) {
    Divisor steps;
    long src_stride, dst_stride;
    long step, limit;
} Axis;

typedef struct __attribute__((aligned(16))) {
    long rank;
    long axes;  // fastest first
} Grid;

typedef struct { long src, dst; } Place;

inline Place locate(global const Grid *restrict grid, uint index, long src_start, long dst_start) {
    Place place = {src_start, dst_start};
    global const Axis *restrict axes = TABLE(Axis, grid, grid->axes);
    const int rank = grid->rank;
    for (int a = 0; a < rank; a++) {
        const Axis axis = axes[a];
        const uint rest = quotient(index, axis.steps), i = index - rest * (uint)axis.steps.value;
        if (axis.step) {
            const long position = min(i * (uint)axis.step, (uint)axis.limit);
            place.src += position * axis.src_stride;
            place.dst += position * axis.dst_stride;
        } else {
            const long2 origin = TABLE(long2, grid, axis.limit)[i];
            place.src += origin.x;
            place.dst += origin.y;
        }
        index = rest;
    }
    return place;
}
