// What the two families' reducing kernels share, and the kernel that combines the totals of a reduction's parts.

typedef struct {  // The grid is over the tiles of one part. For `combine` it is over the results.
    ScalarPlaces scalars;
    Finish finish;
    MinorGrid outer;  // The steps' axes after the first, and then the layers.
    Place step;       // Along the first.
    long ahead;       // On a CPU, how many steps to prefetch ahead.
    long part_bytes;  // From one part's totals to the next's, or 0 if there is only one part.
    Divisor tiles, inner;       // The tiles of a part, and the steps along the first axis.
    uint steps, depth, layers;  // The steps in all, and in one part.
    uint batch;                 // On a CPU, the steps that one slot takes before the next has its turn.
    uint slots, slot_count;     // Table of Places. `dst` has column << 16 | elements << 8 | those at the last step.
    uint columns, pitch;        // Table of each source's offsets along a row of the tile, and the length of one.
    uint sources;               // On a CPU, table of each source's kind of access and the end of its bytes.
    uint aligned;               // On a GPU, whether slots are aligned words.
    uint steps_at;              // On a GPU, where the steps lie in local memory.
    uint fold_shift;            // So many neighbouring elements, as a power of 2, always belong to one result.
    uint members, member_count;  // Table of where the values of one result lie, from the first.
    uint owners, owner_count;    // Table of dst offset << 16 | first value, for the results of one pass.
    uint passes, pass_count;     // Table of what each pass adds to that.
    uint sharers;                // On a GPU, 2 to this power work-items share the members of one result.
    uint in_a_row;               // Whether a pass's results have one member each, and lie in a row like them.
} Reduce;

// On a GPU, one more place after every 32 puts the slots' first values in different banks.
#define PADDED(position) (GROUP > 1 ? (position) + (position) / 32 : (position))

// Leaves a slot's values in local memory, after merging each `fold` neighbouring lanes.
INLINE void put_aside(local Value *values, uint slot, const Sums *sums, uint fold) {
    Value own[ITEMS];
    UNROLLED for (int k = 0; k < ITEMS; k++) own[k] = settle(sums + k / WIDTH, k % WIDTH);
    UNROLLED for (int count = ITEMS; count; count /= 2) {
        if (fold * count == ITEMS) {
            UNROLLED for (int k = 0; k < ITEMS; k++) if (k < count) values[PADDED(slot * count) + k] = own[k];
            break;
        }
        UNROLLED for (int k = 0; k < ITEMS / 2; k++) if (2 * k + 1 < count) own[k] = MERGE_VALUES(own[2 * k], own[2 * k + 1]);
    }
}

// Every one of the work-items that share a result gets the total of them all.
INLINE Total shared_total(Total total, uint sharers, local Total *scratch) {
#if GROUP > 1
#pragma unroll 1
    for (uint apart = sharers / 2; apart; apart /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        scratch[get_local_id(0)] = total;
        barrier(CLK_LOCAL_MEM_FENCE);
        total = merge(total, scratch[get_local_id(0) ^ apart]);
    }
#endif
    return total;
}

INLINE void deliver(global uchar *to, Total total, const Reduce *r) {
    if (r->part_bytes) *(global Total *)to = total;
    else finish(to, total, &r->finish);
}

// Its first source has the totals of `member_count` parts for each of `owner_count` results. A unit has `depth` rounds.
KERNEL combine(ARGUMENTS(Reduce all), local Total *scratch) {
    BEGIN(all);
    const uint sharers = 1 << all.sharers, sharer = get_local_id(0) & (sharers - 1);
    FOR_EACH_TILE(unit) {
#pragma unroll 1
        for (uint round = 0; round < all.depth; round++) {
            const uint result = ((unit * all.depth + round) * GROUP + get_local_id(0)) >> all.sharers;
            const Place place = LOCATE(min(result, all.owner_count - 1));
            global const uchar *totals = sources[0] + place.src[0];
            Total total = *(global const Total *)(totals + sharer * all.part_bytes);
            for (uint part = sharer + sharers; part < all.member_count; part += sharers) {
                total = merge(total, *(global const Total *)(totals + part * all.part_bytes));
            }
            total = shared_total(total, sharers, scratch);
            if (!sharer && result < all.owner_count) finish(dst + place.dst, total, &all.finish);
        }
    }
}
