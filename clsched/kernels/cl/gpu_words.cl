// What the GPU's kernels share.

#define FOR_EACH_TILE(index) for (uint index = first + get_group_id(0), once = 1; once; once = 0)

// Bytes [shift, shift + 16) of the 32 bytes low, high.
static inline uint4 funnel(uint4 low, uint4 high, uint shift) {
    if (shift & 8) {
        low = (uint4)(low.zw, high.xy);
        high.xy = high.zw;
    }
    if (shift & 4) {
        low = (uint4)(low.yzw, high.x);
        high.x = high.y;
    }
    return convert_uint4(upsample((uint4)(low.yzw, high.x), low) >> (ulong4)(shift % 4 * 8));
}
