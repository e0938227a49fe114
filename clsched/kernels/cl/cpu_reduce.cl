// A work-item takes whole tiles. A slot is one vector of 16 lanes, each of which holds PACKED elements, and so has as
// many sums. They stay in registers for a batch of steps. Short batches keep the streams of memory few enough for the
// prefetcher to follow.

#define PACKED (SIZE < 4 ? 4 / SIZE : 1)
#define EACH_PACKED(p) _Pragma("unroll") for (int p = 0; p < PACKED; p++)
#define ZIP(a, b, half) ((V(VALUE))(a.half, b.half)).s08192a3b4c5d6e7f
#define PUT(n, vector) { const V(VALUE) one = vector; MOVE((local uchar *)(values + 16 * (n)), (const uchar *)&one, sizeof one); }

// The slot's first `count` elements, and neutral ones after them. Nothing is read at or after `limit`.
INLINE V(LANE) SIZED(load_part)(global const uchar *from, global const uchar *limit, int count, ulong neutral) {
    LANES(LANE) loaded = {ALL(LANE, neutral)};
    if (from + sizeof loaded > limit) {
        for (int k = 0; k < count; k++) ((ELEMENT *)&loaded)[k] = ((global const ELEMENT *)from)[k];
        return loaded.all;
    }
    MOVE((uchar *)&loaded, from, sizeof loaded);
    const V(LANE) first = (V(LANE))(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) * (LANE)PACKED;
    const LANE some = ((LANE)1 << count % PACKED * 8 * SIZE) - 1;
    const V(LANE) mask = first + (LANE)PACKED <= (LANE)count ? ALL(LANE, -1) : first < (LANE)count ? ALL(LANE, some) : ALL(LANE, 0);
    return (loaded.all & mask) | ((LANE)neutral & ~mask);
}

// Writes a slot's values in order, after merging each `fold` neighbours. It may write as if there were no folding.
INLINE void SIZED(put_aside)(local VALUE *values, V(SUM) *sum, V(SUM) *extra, uint fold) {
#if SIZE == 8 && METHOD == INTEGER_SUM
    const LANES(SUM) sums = {sum[0]}, extras = {extra[0]};
    EACH_LANE(k) values[k] = SETTLE(sums.at[k], extras.at[k]);
#else
    V(VALUE) v[4];
    EACH_PACKED(p) v[p] = SETTLE(sum[p], extra[p]);
    if (PACKED == 4 && fold == 1) {
        const V(VALUE) even[2] = {ZIP(v[0], v[2], lo), ZIP(v[0], v[2], hi)}, odd[2] = {ZIP(v[1], v[3], lo), ZIP(v[1], v[3], hi)};
        PUT(0, ZIP(even[0], odd[0], lo)) PUT(1, ZIP(even[0], odd[0], hi))
        PUT(2, ZIP(even[1], odd[1], lo)) PUT(3, ZIP(even[1], odd[1], hi))
        return;
    }
    if (PACKED == 4) v[0] = MERGE(v[0], v[1]), v[1] = MERGE(v[2], v[3]);
    if (2 * fold == PACKED) {
        PUT(0, ZIP(v[0], v[1], lo)) PUT(1, ZIP(v[0], v[1], hi))
        return;
    }
    if (PACKED > 1) v[0] = MERGE(v[0], v[1]);
    for (uint folded = PACKED; folded < fold; folded *= 2) {
        v[0] = MERGE((V(VALUE))(v[0].even, v[0].even), (V(VALUE))(v[0].odd, v[0].odd));
    }
    PUT(0, v[0])
#endif
}

kernel void SIZED(reduce)(ARGUMENTS(Reduce given), local uint4 *scratch) {
    const Reduce tile = given;
    const Arithmetic *r = &tile.arithmetic;
    const uint per_slot = WIDTH * PACKED;
    local VALUE *restrict values = (local VALUE *)scratch;
    local uchar *saved = (local uchar *)(values + per_slot * tile.slot_count);  // Each slot's sums, between batches.
    const bool has_extra = METHOD != GREATEST && (METHOD == FLOAT_SUM) != (SIZE == 8);
    global const uchar *limit = src + src_start + tile.reach;
    FOR_EACH_TILE(index) {
        const uint part = quotient(index, tile.tiles), begin = part * tile.depth, depth = MIN(tile.depth, tile.steps - begin);
        const Place place = LOCATE(index - part * tile.tiles.value);
        uint outer = quotient(begin, tile.inner), inner = begin - outer * tile.inner.value;
        long at = locate(&tile.outer, tables, outer, place.src, 0).src + inner * tile.step_bytes;
        for (uint done = 0; done < depth;) {
            // A batch is evenly spaced if it is long, and otherwise may go on past the end of the first axis.
            long steps[SHORT_BATCH];
            uchar shifts[SHORT_BATCH];  // To a slot's count of elements at that step.
            uint even = MIN(MIN(tile.batch, depth - done), tile.inner.value - MIN(inner + 1, tile.inner.value)), listed = 0;
            const long even_start = at;
            if (even < SHORT_BATCH) even = 0;
            inner += even, at += even * tile.step_bytes;
            for (; even + listed < MIN(tile.batch, depth - done) && listed < SHORT_BATCH; listed++, at += tile.step_bytes) {
                if (inner == tile.inner.value) inner = 0, at = locate(&tile.outer, tables, ++outer, place.src, 0).src;
                steps[listed] = at, shifts[listed] = ++inner == tile.inner.value ? 0 : 8;
            }
            const bool resumes = done;
            done += even + listed;
            for (uint n = 0; n < tile.slot_count; n++) {
                const long slot = TABLE(long, tile.slots)[n];
                V(SUM) sum[PACKED], extra[PACKED];
                local uchar *own = saved + n * (has_extra ? 2 : 1) * sizeof sum;
                EACH_PACKED(p) SIZED(restart)(sum + p, extra + p, r);
                if (resumes) MOVE((uchar *)sum, own, sizeof sum);
                if (resumes && has_extra) MOVE((uchar *)extra, own + sizeof sum, sizeof sum);
#define ACCUMULATE(from, count)                                                                       \
    {                                                                                                 \
        V(LANE) x;                                                                                    \
        PREFETCH(from + tile.ahead);                                                                  \
        if (count == per_slot) MOVE((uchar *)&x, from, sizeof x);                                     \
        else x = SIZED(load_part)(from, limit, count, r->neutral);                                    \
        if (METHOD == GREATEST) x ^= (LANE)r->flip;                                                   \
        EACH_PACKED(p) SIZED(accumulate)(sum + p, extra + p, x << (SHIFT - 8 * SIZE * p), r);         \
    }
                global const uchar *start = src + (slot >> 16);
                for (uint s = 0; s < even; s++) ACCUMULATE(start + even_start + s * tile.step_bytes, (uchar)(slot >> 8))
                for (uint s = 0; s < listed; s++) ACCUMULATE(start + steps[s], (uchar)(slot >> shifts[s]))
#undef ACCUMULATE
                if (done == depth) {
                    SIZED(put_aside)(values + (n * per_slot >> tile.fold_shift), sum, extra, 1 << tile.fold_shift);
                } else {
                    MOVE(own, (uchar *)sum, sizeof sum);
                    if (has_extra) MOVE(own + sizeof sum, (uchar *)extra, sizeof sum);
                }
            }
        }

        global const uint *members = TABLE(uint, tile.members);
        for (uint pass = 0; pass < tile.pass_count; pass++) {
            const long entry = TABLE(long, tile.passes)[pass];
            global uchar *results = dst + place.dst + part * tile.part_bytes + (entry >> 16);
            local const VALUE *own = values + (ushort)entry;
            // The compiler makes vectors of these two loops.
            if (tile.in_a_row && METHOD == INTEGER_SUM && SIZE <= 2 && r->small_divisor.value) {
#if METHOD == INTEGER_SUM && SIZE <= 2
                for (long n = 0; n < tile.owner_count; n++) ((global ELEMENT *)results)[n] = small_mean(own[n], r);
#endif
            } else if (tile.in_a_row && METHOD == GREATEST) {
                for (long n = 0; n < tile.owner_count; n++) SIZED(finish)(results + n * SIZE, BEGIN(own[n]), r);
            } else {
                for (uint owner = 0; owner < tile.owner_count; owner++) {
                    const long place = TABLE(long, tile.owners)[owner];
                    TOTAL total = BEGIN(own[(ushort)place]);
#pragma unroll 1
                    for (uint m = 1; m < tile.member_count; m++) {
                        const TOTAL next = BEGIN(own[(ushort)place + members[m]]);
                        total = ADD_TOTALS(total, next);
                    }
                    SIZED(finish)(results + (place >> 16), total, r);
                }
            }
        }
    }
}

#undef PACKED
#undef EACH_PACKED
#undef ZIP
#undef PUT
