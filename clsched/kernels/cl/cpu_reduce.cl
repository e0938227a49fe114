// A work-item takes whole tiles. A slot is a few vectors, whose sums stay in registers for a batch of steps. Short
// batches keep the streams of memory few enough for the prefetcher to follow.

#define VECTORS (ITEMS / WIDTH)
#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < VECTORS; v++)

typedef struct { long access, limit; } Source;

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
            Place steps[LONG_BATCH];  // `dst` has the shift to a slot's count of elements at that step.
            const uint batch = MIN(tile.batch, depth - done);
            for (uint s = 0; s < batch; s++, at = moved(at, tile.step, 1)) {
                if (inner == tile.inner.value) inner = 0, outer++, at = LOCATE_IN(tile.outer, outer, place);
                steps[s] = at, steps[s].dst = ++inner == tile.inner.value ? 0 : 8;
            }
            const bool resumes = done;
            done += batch;
            for (uint number = 0; number < tile.slot_count; number++) {
                const Place slot = TABLE(Place, tile.slots)[number];
                global const long *columns = TABLE(long, tile.columns) + (slot.dst >> 16);
                Sums sums[VECTORS];
                EACH_VECTOR(v) sums[v] = begin();
                if (resumes) MOVE((uchar *)sums, saved + number * sizeof sums, sizeof sums);
                for (uint s = 0; s < batch; s++) {
                    const Place from = moved(steps[s], slot, 1);
                    const int count = (uchar)(slot.dst >> steps[s].dst);
                    EACH_SOURCE(n) PREFETCH(sources[n] + from.src[n] + tile.ahead * tile.step.src[n] + (tile.ahead ? 0 : 1024));
                    EACH_VECTOR(v) {
#define OFFSETS(n) (columns + n * tile.pitch + v * WIDTH)
#define BITS(n, type)                                                                                      \
    (ACCESS_OF(n) == POSITION ? TO(type, positions(from.src[n], OFFSETS(n)))                               \
        : load_##type(sources[n], from.src[n] + (known[n].access == DENSE ? v * WIDTH * SIZE_OF(n) : 0), \
                      known[n].access, OFFSETS(n), count - v * WIDTH, known[n].limit))
                        const Values x = FORMULA(BITS);
#undef OFFSETS
#undef BITS
                        const int16 lanes = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) + v * WIDTH;
                        if (count == ITEMS) accumulate(sums + v, x, 1);
                        else accumulate(sums + v, x, TRUTH(lanes < count));
                    }
                }
                if (done == depth) put_aside(values, number, sums, 1 << tile.fold_shift);
                else MOVE(saved + number * sizeof sums, (const uchar *)sums, sizeof sums);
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
