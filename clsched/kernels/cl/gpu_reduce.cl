// One tile for each work-group, and one slot for each work-item. The order of additions depends only on the layout, so
// a float sum is the same on every run.

#define EACH_STEP(s) UNROLLED for (int s = 0; s < STEPS; s++) if (s < batch)

// Takes one slot through the steps of a part, and leaves its last layer in `sums`.
// A step's `dst` has the shift to a slot's count of elements at that step.
INLINE void walk(global const uchar **sources, global const uchar *tables, const Reduce *r, const Scalars scalars,
                 local const Place *steps, uint depth, Place slot, local Value *values, Sums *sums, const bool aligned) {
    const int batch = aligned ? STEPS : 2;  // Words that are not aligned take more registers.
    const uint counts = (ushort)slot.dst, usual = counts >> 8;
    long offsets[SOURCES][ITEMS];
    Fetched fetched[STEPS][SOURCES];
    EACH_SOURCE(n) EACH_ITEM(k) {
        if (ACCESS_OF(n) >= LISTED) offsets[n][k] = TABLE(long, r->columns)[n * r->pitch + (slot.dst >> 16) + k];
    }
#define FETCH(n) if (IS_FIXED(n)) fetch(&fetched[0][n], n, sources[n], steps->src[n] + slot.src[n], offsets[n], 0, usual, aligned);
    FOR_SOURCES(FETCH)
#undef FETCH

    uint layer_end = depth, own_slot = get_local_id(0);
#pragma unroll 1
    for (uint done = 0; done < depth * r->layers; done += batch, steps += batch) {
        int ends[STEPS];
        EACH_STEP(s) {
            ends[s] = (uchar)(counts >> (uint)steps[s].dst);
#define FETCH(n) \
    if (!IS_FIXED(n)) fetch(&fetched[s][n], n, sources[n], steps[s].src[n] + slot.src[n], offsets[n], 0, ends[s], aligned);
            FOR_SOURCES(FETCH)
#undef FETCH
        }
        // With few loads in flight or a long formula, memory would stand idle while that is worked out.
        if ((batch == 2 || !IS_TRIVIAL) && done + 2 * batch <= depth * r->layers) {
            EACH_STEP(s) ask_for(sources[LEAD] + steps[batch + s].src[LEAD] + slot.src[LEAD]);
        }
        EACH_STEP(s) {
            Values x[ITEMS];
#define BITS(n, type) (type)item_of(&fetched[IS_FIXED(n) ? 0 : s][n], n, k, aligned)
            EVALUATE(x, ITEMS, BITS)
#undef BITS
            // Lanes past the usual end are members of no result.
            if (ends[s] == usual) EACH_ITEM(k) accumulate(sums + k, x[k], 1);
            else if (ends[s]) EACH_ITEM(k) accumulate(sums + k, x[k], k < ends[s]);
            if (HAS_LAYERS && done + s + 1 == layer_end && layer_end < depth * r->layers) {
                put_aside(values, own_slot, sums, 1 << r->fold_shift);
                EACH_ITEM(k) sums[k] = begin();
                layer_end += depth, own_slot += GROUP;
            }
        }
    }
}

KERNEL reduce(ARGUMENTS(Reduce tile), local ulong4 *memory) {  // That type has it aligned for all that lies there.
    local Total *scratch = (local Total *)memory;
    BEGIN(tile);
    local Value *values = (local Value *)scratch;
    local Place *steps = (local Place *)((local uchar *)scratch + tile.steps_at);
    const uint index = first + get_group_id(0), item = get_local_id(0), part = quotient(index, tile.tiles);
    const Place slot = TABLE(Place, tile.slots)[item], place = LOCATE(index - part * tile.tiles.value);

    // The work-items share out finding where the steps lie. Those that fill up the last batch have no elements.
    const uint first_step = part * tile.depth, depth = min(tile.depth, tile.steps - first_step), count = depth * tile.layers;
#pragma unroll 1
    for (uint s = item; s < (count + STEPS - 1) / STEPS * STEPS; s += GROUP) {
        const uint step = first_step + min(s, count - 1), outer = quotient(step, tile.inner), inner = step - outer * tile.inner.value;
        Place at = moved(LOCATE_IN(tile.outer, outer, place), tile.step, inner);
        at.dst = s >= count ? 16 : inner + 1 == tile.inner.value ? 0 : 8;
        steps[s] = at;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    Sums sums[ITEMS];
    EACH_ITEM(k) sums[k] = begin();
    if (IS_LIGHT && tile.aligned) walk(sources, tables, &tile, scalars, steps, depth, slot, values, sums, true);
    else walk(sources, tables, &tile, scalars, steps, depth, slot, values, sums, false);
    put_aside(values, (tile.layers - 1) * GROUP + item, sums, 1 << tile.fold_shift);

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
