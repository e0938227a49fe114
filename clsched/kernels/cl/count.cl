// Adds 1, or the formula's second value, to the bin that its first names. A unit of work is some words of one block.
// It counts in local memory if the bins fit there, and then adds that to the destination.
//
// Each counter has several copies, side by side. Neighbouring work-items on a GPU, and neighbouring elements on a CPU,
// use different ones, so a constant background is counted as fast as noise.

typedef struct {  // The grid is over the rows of all blocks.
    ScalarPlaces scalars;
    long stride[SOURCES];       // Along a row.
    Divisor words, blocks;      // That a row can touch, and in all.
    uint length, rows;          // The elements of a row, and the rows of a block.
    uint unit_words;
    uint bins, is_local, copies;  // There are 2 to the power of `copies`.
    uint pitch, unused;           // The bytes of one bin's copies.
} Count;

#if IS_WEIGHTED
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
typedef double Counter;
#define ADD_DOUBLE(space, to, amount)                                                      \
    for (ulong seen = 0, old = 1; seen != old;) {                                          \
        old = seen;                                                                        \
        seen = atom_cmpxchg((volatile space ulong *)(to), old, as_ulong(as_double(old) + (amount))); \
    }
INLINE void add_global(global ulong *to, Counter amount) { ADD_DOUBLE(global, to, amount) }
#else
typedef uint Counter;
// OpenCL 1.2 has no 64-bit atomics, so whoever makes the low half overflow carries.
INLINE void add_global(global ulong *to, Counter amount) {
    volatile global uint *halves = (volatile global uint *)to;
    if (atomic_add(halves, amount) + amount < amount) atomic_inc(halves + 1);
}
#endif

INLINE void add_local(local Counter *to, Counter amount) {
#if GROUP == 1
    *to += amount;
#elif IS_WEIGHTED
    ADD_DOUBLE(local, to, amount)
#else
    atomic_add(to, amount);
#endif
}

// The last two are constants. Where adding is slow, a run of one label is first added up in a register.
INLINE void count_words(global const uchar **sources, global const uchar *tables, const Grid *grid, Place starts,
                        const Count *c, const Scalars scalars, uint block, uint from, uint until,
                        global ulong *counts, local Counter *counters, const bool is_local, const bool is_sure) {
    const uint item = get_local_id(0), mask = (1 << c->copies) - 1;
    const bool merges = !is_local || (IS_WEIGHTED && GROUP > 1);
    long offsets[SOURCES][ITEMS];
    EACH_SOURCE(n) EACH_ITEM(k) offsets[n][k] = k * c->stride[n];
    LABEL held = c->bins;
    Counter amount = 0;
    local uchar *own_copy = (local uchar *)(counters + (item & mask));
    uint located = UINT_MAX;
    Place place;
#define ADD(copy)                                                                  \
    if (held < c->bins) {                                                          \
        if (is_local) add_local(counters + ((uint)held << c->copies | ((copy) & mask)), amount); \
        else add_global(counts + held, amount);                                    \
    }
    for (uint base = from + item; base < until; base += STEPS * GROUP) {
        Fetched fetched[STEPS][SOURCES];
        int begins[STEPS], ends[STEPS];
        UNROLLED for (int s = 0; s < STEPS; s++) {
            const uint index = base + s * GROUP, row = quotient(index, c->words);
            if (row != located) place = LOCATE_IN(*grid, block * c->rows + min(row, c->rows - 1), starts), located = row;
            const uint head = ACCESS_OF(LEAD) == DENSE ? (uint)place.src[LEAD] / SIZE_OF(LEAD) % ITEMS : 0;
            const int along = ITEMS * (index - row * c->words.value) - head, left = index < until ? c->length - along : 0;
            begins[s] = along < 0 ? -along : 0, ends[s] = left < ITEMS ? left : ITEMS;
#define FETCH(n) \
    fetch(&fetched[s][n], n, sources[n], place.src[n] + along * c->stride[n], offsets[n], begins[s], ends[s], n == LEAD);
            FOR_SOURCES(FETCH)
        }
        UNROLLED for (int s = 0; s < STEPS; s++) {
            const uint inside = begins[s] < ends[s] ? (1u << ends[s]) - (1u << begins[s]) : 0;
#define BITS(n, type) (type)item_of(&fetched[s][n], n, k, n == LEAD)
            if (is_sure && inside == (1u << ITEMS) - 1) {  // What lies in no bin goes to a spare one, with no branch.
                EACH_ITEM(k) add_local((local Counter *)(own_copy + min((uint)FORMULA(BITS).first, c->bins) * c->pitch), 1);
                continue;
            }
            EACH_ITEM(k) {
                if (!(inside >> k & 1)) continue;
                const Values x = FORMULA(BITS);
#undef BITS
                if (merges && x.first != held) {
                    ADD(item)
                    amount = 0;
                }
                held = x.first, amount = (merges ? amount : 0) + WEIGHT(x);
                if (!merges) ADD(GROUP == 1 ? k : item)
            }
        }
    }
    if (merges) ADD(item)
#undef ADD
}

KERNEL count(ARGUMENTS(Count given), local Counter *counters) {
    BEGIN(given);
    const Count c = given;
    const Place starts = {SOURCE_STARTS, dst_start};
    const uint item = get_local_id(0), mask = (1 << c.copies) - 1, bins = c.is_local ? c.bins : 0;
    FOR_EACH_TILE(unit) {
        // Blocks take turns, so that those which read the same elements find them in the cache.
        const uint turn = quotient(unit, c.blocks), block = unit - turn * c.blocks.value, from = turn * c.unit_words;
        const uint until = min(from + c.unit_words, c.rows * c.words.value);
        global ulong *counts = (global ulong *)(dst + LOCATE(block * c.rows).dst);
        for (uint n = item; n < (bins + 1) << c.copies; n += GROUP) counters[n] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
#define COUNT(is_local, is_sure) \
    count_words(sources, tables, &grid, starts, &c, own, block, from, until, counts, counters, is_local, is_sure)
        Scalars own = scalars;
        if (!c.is_local) COUNT(false, false);
#ifdef MARGIN  // The estimate of an integer's bin is as a rule always right, and the compiler then drops the search.
        else if (as_float(own.MARGIN) >= 0.5f) own.MARGIN = as_uint(INFINITY), COUNT(true, true);
#endif
        else COUNT(true, false);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint bin = item; bin < bins; bin += GROUP) {
            Counter total = 0;
            for (uint copy = 0; copy <= mask; copy++) total += counters[bin << c.copies | ((copy + item) & mask)];
            if (total != 0) add_global(counts + bin, total);
        }
    }
}
