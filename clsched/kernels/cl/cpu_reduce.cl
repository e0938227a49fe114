// A work-item takes whole tiles. A slot is a few vectors, whose sums stay in registers for a batch of steps. Short
// batches keep the streams of memory few enough for the prefetcher to follow.

#define VECTORS (ITEMS / WIDTH)
#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < VECTORS; v++)

#define LANE_NUMBERS (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define OFFSETS(n) (TABLE(long, r->columns) + (slot.dst >> 16) + n * r->pitch + v * WIDTH)
#define OR_POSITIONS(n, type, loaded) (ACCESS_OF(n) == POSITION ? TO(type, positions(from.src[n], OFFSETS(n))) : loaded)

typedef struct { long access, limit; } Source;

// A step's `dst` has the shift to a slot's count of elements at that step.
typedef struct { Place steps[LONG_BATCH], furthest; uint count; } Batch;

// Takes a slot through a batch, if whole vectors can be loaded from every source.
INLINE void walk_dense(Sums *sums, global const uchar **sources, global const uchar *tables, const Reduce *r,
                       const Scalars scalars, const Batch *batch, Place slot) {
    for (long s = 0; s < batch->count; s++) {
        const Place from = moved(batch->steps[s], slot, 1);
        const int count = (uchar)(slot.dst >> batch->steps[s].dst);
        EACH_SOURCE(n) PREFETCH(sources[n] + from.src[n] + (r->ahead ? r->ahead * r->step.src[n] : 1024));
#define BITS(n, type) OR_POSITIONS(n, type, load_##type(sources[n], from.src[n] + v * WIDTH * SIZE_OF(n), DENSE, 0, WIDTH, LONG_MAX))
        if (count == ITEMS) EACH_VECTOR(v) accumulate(sums + v, FORMULA(BITS), 1);
        else EACH_VECTOR(v) accumulate(sums + v, FORMULA(BITS), TRUTH(LANE_NUMBERS < count - v * WIDTH));
#undef BITS
    }
}

// The same for any sources, one vector after another.
INLINE void walk(local uchar *saved, global const uchar **sources, const Source *known, global const uchar *tables,
                 const Reduce *r, const Scalars scalars, const Batch *batch, Place slot) {
#pragma unroll 1
    for (int v = 0; v < VECTORS; v++) {
        Sums sums;
        MOVE((uchar *)&sums, saved + v * sizeof sums, sizeof sums);
        for (long s = 0; s < batch->count; s++) {
            const Place from = moved(batch->steps[s], slot, 1);
            const int count = (uchar)(slot.dst >> batch->steps[s].dst) - v * WIDTH;
#define START(n) (from.src[n] + (known[n].access == DENSE ? v * WIDTH * SIZE_OF(n) : 0))
#define BITS(n, type) OR_POSITIONS(n, type, load_##type(sources[n], START(n), known[n].access, OFFSETS(n), count, known[n].limit))
            accumulate(&sums, FORMULA(BITS), TRUTH(LANE_NUMBERS < count));
#undef BITS
        }
        MOVE(saved + v * sizeof sums, (const uchar *)&sums, sizeof sums);
    }
}

KERNEL reduce(ARGUMENTS(Reduce given), local Total *scratch) {
    BEGIN(given);
    const Reduce tile = given;
    const Place starts = {SOURCE_STARTS, 0};
    local Value *restrict values = (local Value *)scratch;
    local uchar *saved = (local uchar *)(values + ITEMS * tile.slot_count);  // Each slot's sums, between batches.
    Source known[SOURCES];
    EACH_SOURCE(n) known[n] = TABLE(Source, tile.sources)[n], known[n].limit += starts.src[n];
    FOR_EACH_TILE(index) {
        const uint part = quotient(index, tile.tiles), first_step = part * tile.depth;
        const uint depth = MIN(tile.depth, tile.steps - first_step);
        const Place place = LOCATE(index - part * tile.tiles.value);
        uint outer = quotient(first_step, tile.inner), inner = first_step - outer * tile.inner.value;
        Place at = moved(LOCATE_IN(tile.outer, outer, place), tile.step, inner);
        for (uint done = 0; done < depth;) {
            Batch batch;
            batch.count = MIN(tile.batch, depth - done);
            EACH_SOURCE(n) batch.furthest.src[n] = LONG_MIN;
            for (uint s = 0; s < batch.count; s++, at = moved(at, tile.step, 1)) {
                if (inner == tile.inner.value) inner = 0, outer++, at = LOCATE_IN(tile.outer, outer, place);
                batch.steps[s] = at, batch.steps[s].dst = ++inner == tile.inner.value ? 0 : 8;
                EACH_SOURCE(n) if (at.src[n] > batch.furthest.src[n]) batch.furthest.src[n] = at.src[n];
            }
            const bool resumes = done;
            done += batch.count;
            for (uint number = 0; number < tile.slot_count; number++) {
                const Place slot = TABLE(Place, tile.slots)[number];
                Sums sums[VECTORS];
                local uchar *own = saved + number * sizeof sums;
                bool is_dense = true;
                EACH_SOURCE(n) {
                    const long end = batch.furthest.src[n] + slot.src[n] + ITEMS * SIZE_OF(n);
                    is_dense &= ACCESS_OF(n) == POSITION || (known[n].access == DENSE && end <= known[n].limit);
                }
                EACH_VECTOR(v) sums[v] = begin();
                if (is_dense) {
                    if (resumes) MOVE((uchar *)sums, own, sizeof sums);
                    walk_dense(sums, sources, tables, &tile, scalars, &batch, slot);
                } else {
                    if (!resumes) MOVE(own, (const uchar *)sums, sizeof sums);
                    walk(own, sources, known, tables, &tile, scalars, &batch, slot);
                    MOVE((uchar *)sums, own, sizeof sums);
                }
                if (done < depth) MOVE(own, (const uchar *)sums, sizeof sums);
                else if (tile.fold_shift == 1) put_aside(values, number, sums, 2);  // Halving then stays in vectors.
                else put_aside(values, number, sums, 1 << tile.fold_shift);
            }
        }

        global const uint *members = TABLE(uint, tile.members);
        for (uint pass = 0; pass < tile.pass_count; pass++) {
            const long entry = TABLE(long, tile.passes)[pass];
            global uchar *results = dst + place.dst + part * tile.part_bytes + (entry >> 16);
            local const Value *own = values + (ushort)entry;
            if (tile.in_a_row) {  // The compiler makes vectors of this loop.
                for (long k = 0; k < tile.owner_count; k++) finish(results + k * sizeof(RESULT), TOTAL_OF(own[k]), &tile.finish);
                continue;
            }
            for (uint owner = 0; owner < tile.owner_count; owner++) {
                const long place = TABLE(long, tile.owners)[owner];
                Total total = TOTAL_OF(own[(ushort)place]);
#pragma unroll 1
                for (uint m = 1; m < tile.member_count; m++) total = merge(total, TOTAL_OF(own[(ushort)place + members[m]]));
                deliver(results + (place >> 16), total, &tile);
            }
        }
    }
}
