// Loading 16 bytes at once, from any address.

// Loads an aligned word. NVIDIA's cards from Ampere on are asked to bring its neighbours into the cache too: another
// work-group will want them shortly, and memory serves 256 bytes at once much faster than in pieces.
static inline uint4 load_ahead(global const uchar *from) {
#if PREFETCH_HINT
    uint x, y, z, w;
    asm volatile("ld.global.nc.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(from));
    return (uint4)(x, y, z, w);
#else
    return *(global const uint4 *)from;
#endif
}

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
