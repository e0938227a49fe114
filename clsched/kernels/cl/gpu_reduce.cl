// One tile for each work-group, and one slot for each work-item. The order of additions depends only on the layout, so
// a float sum is the same on every run.

// Takes one slot through the steps of a part.
INLINE void walk(global const uchar **sources, global const uchar *tables, const Reduce *r,
                 const Scalars scalars, uint part, Place start, uint notes, local Value *values, const bool aligned) {
    const int usual = (uchar)(notes >> 8), at_last = (uchar)notes;
    long offsets[SOURCES][ITEMS];
    Fetched fetched[STEPS][SOURCES];
    EACH_SOURCE(n) {
        if (ACCESS_OF(n) >= LISTED) EACH_ITEM(k) offsets[n][k] = TABLE(long, r->columns)[n * r->pitch + (notes >> 16) + k];
        if (IS_FIXED(n)) fetch(&fetched[0][n], n, sources[n], start.src[n], offsets[n], 0, usual, aligned);
    }

    const uint first_step = part * r->depth, depth = min(r->depth, r->steps - first_step), count = depth * r->layers;
    uint outer = quotient(first_step, r->inner), inner = first_step - outer * r->inner.value;
    Place at = moved(LOCATE_IN(r->outer, outer, start), r->step, inner);
    uint layer_end = depth, own_slot = get_local_id(0);
    Sums sums[ITEMS];
    EACH_ITEM(k) sums[k] = begin();
    for (uint done = 0; done < count; done += STEPS) {
        int ends[STEPS];
#define EACH_STEP UNROLLED for (int s = 0; s < STEPS; s++) if (done + s < count)
        EACH_STEP {
            if (inner == r->inner.value) inner = 0, outer++, at = LOCATE_IN(r->outer, outer, start);
            ends[s] = ++inner == r->inner.value ? at_last : usual;
            EACH_SOURCE(n) if (!IS_FIXED(n)) fetch(&fetched[s][n], n, sources[n], at.src[n], offsets[n], 0, ends[s], aligned);
            at = moved(at, r->step, 1);
        }
        EACH_STEP {
            Values x[ITEMS];
#define BITS(n, type) (type)item_of(&fetched[IS_FIXED(n) ? 0 : s][n], n, k, aligned)
            EACH_ITEM(k) x[k] = FORMULA(BITS);
#undef BITS
            // Lanes past the usual end are members of no result.
            if (ends[s] == usual) EACH_ITEM(k) accumulate(sums + k, x[k], 1);
            else EACH_ITEM(k) accumulate(sums + k, x[k], k < ends[s]);
            if (HAS_LAYERS && done + s + 1 == layer_end) {
                put_aside(values, own_slot, sums, 1 << r->fold_shift);
                EACH_ITEM(k) sums[k] = begin();
                layer_end += depth, own_slot += GROUP;
            }
        }
#undef EACH_STEP
    }
    if (!HAS_LAYERS) put_aside(values, own_slot, sums, 1 << r->fold_shift);
}

KERNEL reduce(ARGUMENTS(Reduce tile), local Total *scratch) {
    BEGIN(tile);
    local Value *values = (local Value *)scratch;
    const uint index = first + get_group_id(0), item = get_local_id(0), part = quotient(index, tile.tiles);
    const Place slot = TABLE(Place, tile.slots)[item], place = LOCATE(index - part * tile.tiles.value);
    const Place start = moved(place, slot, 1);
    if (IS_LIGHT && tile.aligned) walk(sources, tables, &tile, scalars, part, start, slot.dst, values, true);
    else walk(sources, tables, &tile, scalars, part, start, slot.dst, values, false);

    const uint sharers = 1 << tile.sharers, sharer = item & (sharers - 1), owner = item >> tile.sharers;
    const bool owns = owner < tile.owner_count;
    const long own_entry = TABLE(long, tile.owners)[owns ? owner : 0];
    global const uint *restrict members = TABLE(uint, tile.members);
    const uint first_member = members[sharer];
    global uchar *results = dst + place.dst + part * tile.part_bytes;
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
    for (uint pass = 0; pass < tile.pass_count; pass++) {
        const long entry = own_entry + TABLE(long, tile.passes)[pass];
        const uint position = (ushort)entry;
        Total total = TOTAL_OF(values[PADDED(position + first_member)]);
        for (uint m = sharer + sharers; m < tile.member_count; m += sharers) {
            total = merge(total, TOTAL_OF(values[PADDED(position + members[m])]));
        }
        // With sharers there is only one pass, so their totals can take the place of the values.
        total = shared_total(total, sharers, scratch);
        if (owns && !sharer) deliver(results + (entry >> 16), total, &tile);
    }
}
