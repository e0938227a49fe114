// A reduction of one source whose results have few members each, such as a halving. Each item is one result, and is
// taken element by element, so nothing passes through local memory. Neighbouring work-items have neighbouring results,
// and the cache serves the elements that lie between those of one load.

typedef struct {  // The grid is over the tiles.
    ScalarPlaces scalars;
    Finish finish;
    uint sources, targets;       // Tables of each result's two offsets from the tile's: for each item, the whole group's.
    uint members, member_count;  // Table of the offsets of one result's members from its first.
    uint in_pairs, unused;       // Whether each of those stands for the element after it too, which saves an address.
} Pooling;

INLINE void pool(global const uchar *src, global const uchar *tables, const Pooling *tile, const Scalars scalars,
                 const uint *offsets, Sums *sums, const int run) {
#pragma unroll 1
    for (uint done = 0; done < tile->member_count; done += POOLED) {
        ulong bits[POOLED][ITEMS][2];
#define EACH_MEMBER UNROLLED for (int m = 0; m < POOLED; m++) if (done + m < tile->member_count)
#define EACH_ELEMENT EACH_ITEM(k) UNROLLED for (int e = 0; e < 2; e++) if (e < run)
        EACH_MEMBER {
            global const uchar *member = src + TABLE(long, tile->members)[done + m];
            EACH_ELEMENT bits[m][k][e] = load_bits(member + offsets[k] + e * SIZE_OF(0), SIZE_OF(0));
        }
#define BITS(n, type) (type)bits[m][k][e]
        EACH_MEMBER EACH_ELEMENT accumulate(sums + k, FORMULA(BITS), 1);
#undef BITS
    }
}

KERNEL pooling(ARGUMENTS(Pooling tile)) {
    BEGIN(tile);
    const Place place = LOCATE(first + get_group_id(0));
    const uint item = get_local_id(0);
    uint offsets[ITEMS];
    Sums sums[ITEMS];
    EACH_ITEM(k) offsets[k] = (TABLE(uint, tile.sources) + item)[k * GROUP], sums[k] = begin();
    // A slot has so many bytes that their pairs would take too many registers.
    if (SIZE_OF(0) > 1 && tile.in_pairs) pool(sources[0] + place.src[0], tables, &tile, scalars, offsets, sums, 2);
    else pool(sources[0] + place.src[0], tables, &tile, scalars, offsets, sums, 1);
    EACH_ITEM(k) offsets[k] = (TABLE(uint, tile.targets) + item)[k * GROUP];
    EACH_ITEM(k) finish(dst + place.dst + offsets[k], TOTAL_OF(settle(sums + k, 0)), &tile.finish);
}
