// A reduction of one source whose results have few members each, such as a halving. Each item is one result, and is
// taken element by element, so nothing passes through local memory. Neighbouring work-items have neighbouring results,
// and the cache serves the elements that lie between those of one load.

typedef struct {  // The grid is over the tiles.
    ScalarPlaces scalars;
    Finish finish;
    uint sources, targets;       // Tables of each result's two offsets from the tile's: for each item, the whole group's.
    uint members, member_count;  // Table of the offsets of one result's members from its first.
} Pooling;

KERNEL pooling(ARGUMENTS(Pooling tile)) {
    BEGIN(tile);
    const Place place = LOCATE(first + get_group_id(0));
    const uint item = get_local_id(0);
    uint offsets[ITEMS];
    Sums sums[ITEMS];
    EACH_ITEM(k) offsets[k] = (TABLE(uint, tile.sources) + item)[k * GROUP], sums[k] = begin();
#pragma unroll 1
    for (uint done = 0; done < tile.member_count; done += POOLED) {
        ulong bits[POOLED][ITEMS];
#define EACH_MEMBER UNROLLED for (int m = 0; m < POOLED; m++) if (done + m < tile.member_count)
        EACH_MEMBER {
            global const uchar *member = sources[0] + place.src[0] + TABLE(long, tile.members)[done + m];
            EACH_ITEM(k) bits[m][k] = load_bits(member + offsets[k], SIZE_OF(0));
        }
#define BITS(n, type) (type)bits[m][k]
        EACH_MEMBER EACH_ITEM(k) accumulate(sums + k, FORMULA(BITS), 1);
#undef BITS
#undef EACH_MEMBER
    }
    EACH_ITEM(k) offsets[k] = (TABLE(uint, tile.targets) + item)[k * GROUP];
    EACH_ITEM(k) finish(dst + place.dst + offsets[k], TOTAL_OF(settle(sums + k, 0)), &tile.finish);
}
