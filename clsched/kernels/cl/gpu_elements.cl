// Element by element, in the destination's order: neighbouring work-items write neighbouring elements and read from
// wherever those are. Each has 16 bytes in flight, or four loads.
//
// With 16-byte elements this is the vector copy, for aligned rows. With narrower ones it serves copies too small or
// too scattered to gain from a tile.

#define IN_FLIGHT (SIZE < 4 ? 4 : 16 / SIZE)

kernel void SIZED(elements)(ARGUMENTS(uint count)) {
    const uint start = (first + get_group_id(0)) * (IN_FLIGHT * GROUP) + get_local_id(0);
    ELEMENT values[IN_FLIGHT];
    long targets[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
        if (start + k * GROUP < count) {
            const Place place = LOCATE(start + k * GROUP);
            values[k] = *(global const ELEMENT *)(src0 + place.src[0]);
            targets[k] = place.dst;
        }
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
        if (start + k * GROUP < count) *(global ELEMENT *)(dst + targets[k]) = values[k];
    }
}

#undef IN_FLIGHT
