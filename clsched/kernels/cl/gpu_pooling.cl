// A reduction whose results have few members each, such as a halving. Each lane takes one result by itself, element by
// element, so nothing passes through local memory. Neighbouring work-items have neighbouring results, and the cache
// serves the elements that lie between those of one load.

#ifndef POOLING_SHARED
#define POOLING_SHARED
typedef struct {  // The grid is over the tiles.
    Arithmetic arithmetic;
    uint sources, targets;       // Tables of each result's two offsets from the tile's: for each lane, the whole group's.
    uint members, member_count;  // Table of the offsets of one result's members from its first.
} Pooling;
#endif

kernel void SIZED(pooling)(ARGUMENTS(Pooling tile)) {
    const Arithmetic *r = &tile.arithmetic;
    const Place place = LOCATE(first + get_group_id(0));
    const uint item = get_local_id(0), batch = POOLING_LOADS / WIDTH;
    uint offsets[WIDTH];
    EACH_LANE(k) offsets[k] = (TABLE(uint, tile.sources) + item)[k * GROUP];
    LANES(SUM) sum, extra;
    SIZED(restart)(&sum.all, &extra.all, r);
#pragma unroll 1
    for (uint done = 0; done < tile.member_count; done += batch) {
        LANES(LANE) x[POOLING_LOADS / WIDTH];
#define EACH_MEMBER _Pragma("unroll") for (int m = 0; m < POOLING_LOADS / WIDTH; m++) if (done + m < tile.member_count)
        EACH_MEMBER {
            global const uchar *member = src + place.src + TABLE(long, tile.members)[done + m];
            EACH_LANE(k) x[m].at[k] = *(global const ELEMENT *)(member + offsets[k]);
        }
        EACH_MEMBER SIZED(accumulate)(&sum.all, &extra.all, (x[m].all << SHIFT) ^ (LANE)(METHOD == GREATEST ? r->flip : 0), r);
#undef EACH_MEMBER
    }
    EACH_LANE(k) offsets[k] = (TABLE(uint, tile.targets) + item)[k * GROUP];
    EACH_LANE(k) SIZED(finish)(dst + place.dst + offsets[k], BEGIN(SETTLE(sum.at[k], extra.at[k])), r);
}
