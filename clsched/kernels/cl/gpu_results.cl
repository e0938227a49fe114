// Storing several results at once.

// They make up one aligned word of 2 to 16 bytes. `count` is a constant.
INLINE void store_results(global uchar *to, const Values *x, const int count) {
    const int size = sizeof(RESULT);
    uint words[4] = {0, 0, 0, 0};
    UNROLLED for (int k = 0; k < count; k++) {
        words[k * size / 4] |= (uint)x[k].first << k * size % 4 * 8;
        if (size == 8) words[(2 * k + 1) % 4] = (ulong)x[k].first >> 32;
    }
    if (count * size == 2) *(global ushort *)to = words[0];
    if (count * size == 4) *(global uint *)to = words[0];
    if (count * size == 8) *(global uint2 *)to = (uint2)(words[0], words[1]);
    if (count * size == 16) *(global uint4 *)to = (uint4)(words[0], words[1], words[2], words[3]);
}
