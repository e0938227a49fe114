// One tile for each work-group, and one slot of 16 bytes for each work-item. The order of additions depends only on the
// layout, so a float sum is the same on every run.

#ifndef REDUCE_SHARED
#define REDUCE_SHARED
// One more place after every 32 puts the slots' first values in different banks.
#define PADDED(position) ((position) + (position) / 32)

// The word, with `filler` after its first `bytes` bytes.
static inline uint4 cut_off(uint4 word, int bytes, uint4 filler) {
    // Oclgrind 21.10 clamps a vector of integers to garbage if the bounds are scalars.
    const int4 kept = clamp(8 * bytes - (int4)(0, 32, 64, 96), (int4)0, (int4)32);
    return bitselect(filler, word, convert_uint4(((ulong4)1 << convert_ulong4(kept)) - 1));
}
#endif

// Leaves a slot's values in local memory, after merging each `fold` neighbouring lanes.
INLINE void SIZED(put_aside)(local VALUE *values, uint slot, V(SUM) sum, V(SUM) extra, uint fold) {
    const LANES(SUM) sums = {sum}, extras = {extra};
    VALUE own[WIDTH];
    EACH_LANE(k) own[k] = SETTLE(sums.at[k], extras.at[k]);
#pragma unroll
    for (int count = WIDTH; count; count /= 2) {
        if (fold * count == WIDTH) {
            EACH_LANE(k) if (k < count) values[PADDED(slot * count) + k] = own[k];
            break;
        }
        EACH_LANE(k) if (2 * k + 1 < count) own[k] = MERGE(own[2 * k % WIDTH], own[(2 * k + 1) % WIDTH]);
    }
}

// Takes one slot through the steps of a part. `aligned` is a constant: a slot that is not needs two words for each step,
// and so has half as many steps in flight. More registers would cost more in occupancy than they gain.
INLINE void SIZED(walk)(global const uchar *src, global const uchar *tables, const Reduce *r, uint part, long start,
                        long slot, local VALUE *values, const bool aligned) {
    const int batch = aligned ? REDUCE_LOADS : REDUCE_LOADS / 2;
    const uint usual_bytes = (uchar)(slot >> 8) * SIZE, last_bytes = (uchar)slot * SIZE;
    const uint4 flip = as_uint4((ulong2)r->arithmetic.flip), neutral = as_uint4((ulong2)r->arithmetic.neutral);

    const uint begin = part * r->depth, depth = min(r->depth, r->steps - begin), count = depth * r->layers;
    uint outer = quotient(begin, r->inner), inner = begin - outer * r->inner.value;
    long at = locate(&r->outer, tables, outer, start, 0).src + inner * r->step_bytes;
    uint layer_end = depth, own_slot = get_local_id(0);
    V(SUM) sum, extra;
    SIZED(restart)(&sum, &extra, &r->arithmetic);
    for (uint done = 0; done < count; done += batch) {
        uint4 low[REDUCE_LOADS], high[REDUCE_LOADS];
        uint notes[REDUCE_LOADS];  // Each is the bytes that count, times 16, plus the shift.
#define EACH_STEP _Pragma("unroll") for (int s = 0; s < REDUCE_LOADS; s++) if (s < batch && done + s < count)
        EACH_STEP {
            if (inner == r->inner.value) inner = 0, at = locate(&r->outer, tables, ++outer, start, 0).src;
            const uint bytes = ++inner == r->inner.value ? last_bytes : usual_bytes, shift = aligned ? 0 : at & 15;
            notes[s] = bytes << 4 | shift;
            // A word that holds none of those bytes may lie outside the buffer.
            low[s] = bytes ? load_ahead(src + at - shift) : 0;
            high[s] = !aligned && shift + bytes > 16 ? *(global const uint4 *)(src + at - shift + 16) : 0;
            at += r->step_bytes;
        }
        EACH_STEP {
            uint4 word = aligned ? low[s] : funnel(low[s], high[s], notes[s] & 15);
            if (notes[s] >> 4 < usual_bytes) word = cut_off(word, notes[s] >> 4, neutral);
            if (METHOD == GREATEST) word ^= flip;
#if SIZE == 8
            const LANES(LANE) x = {as_ulong2(word)};
#else
            const uint parts[4] = {word.x, word.y, word.z, word.w};
            LANES(LANE) x;
            EACH_LANE(k) x.at[k] = parts[k * SIZE / 4] << (SHIFT - k * SIZE % 4 * 8);
#endif
            SIZED(accumulate)(&sum, &extra, x.all, &r->arithmetic);
            if (done + s + 1 == layer_end) {
                SIZED(put_aside)(values, own_slot, sum, extra, 1 << r->fold_shift);
                SIZED(restart)(&sum, &extra, &r->arithmetic);
                layer_end += depth, own_slot += GROUP;
            }
        }
#undef EACH_STEP
    }
}

kernel void SIZED(reduce)(ARGUMENTS(Reduce tile), local uint4 *scratch) {
    local VALUE *values = (local VALUE *)scratch;
    const uint index = first + get_group_id(0), item = get_local_id(0), part = quotient(index, tile.tiles);
    const long slot = TABLE(long, tile.slots)[item];
    const Place place = LOCATE(index - part * tile.tiles.value);
    const long start = place.src + (slot >> 16);
    if (tile.aligned) SIZED(walk)(src, tables, &tile, part, start, slot, values, true);
    else SIZED(walk)(src, tables, &tile, part, start, slot, values, false);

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
        TOTAL total = BEGIN(values[PADDED(position + first_member)]);
        for (uint m = sharer + sharers; m < tile.member_count; m += sharers) {
            const TOTAL next = BEGIN(values[PADDED(position + members[m])]);
            total = ADD_TOTALS(total, next);
        }
        // With sharers there is only one pass, so their totals can take the place of the values.
        for (uint apart = sharers / 2; apart; apart /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            ((local TOTAL *)scratch)[item] = total;
            barrier(CLK_LOCAL_MEM_FENCE);
            const TOTAL other = ((local TOTAL *)scratch)[item ^ apart];
            total = ADD_TOTALS(total, other);
        }
        if (owns && !sharer) SIZED(finish)(results + (entry >> 16), total, &tile.arithmetic);
    }
}
