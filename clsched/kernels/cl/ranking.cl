// Reductions that go over each block several times, by the unsigned keys of type T that the formula gives. Some
// work-items share each result, and a unit of work has `rounds` results for each such team.

typedef struct {  // The grid is over the results.
    ScalarPlaces scalars;
    MinorGrid outer;  // A block's axes after the first.
    Place step;       // Along the first.
    Divisor inner;
    uint results, members, rounds;
    uint sharers, digit_bits;  // There are 2 to the power of `sharers`.
} Ranking;

// Runs a statement for each member that this work-item has, as the Values x.
#define BITS(n, type) (type)load_bits(sources[n] + at.src[n], SIZE_OF(n))
#define FOR_EACH_MEMBER(statement)                                                \
    {                                                                             \
        Place line = place;                                                       \
        for (uint m = sharer, known = 0; m < r->members; m += sharers) {          \
            const uint outer = quotient(m, r->inner);                             \
            if (outer != known) line = LOCATE_IN(r->outer, known = outer, place); \
            const Place at = moved(line, r->step, m - outer * r->inner.value);    \
            const Values x = FORMULA(BITS);                                       \
            statement                                                             \
        }                                                                         \
    }
#define BLOCK global const uchar **sources, global const uchar *tables, const Ranking *r, const Scalars scalars, const Place place

#if IS_SELECTION
// Each pass counts the next digit of the keys that begin with what has been found.
INLINE T selected(BLOCK, local uint *scratch) {
    const uint sharers = 1 << r->sharers, sharer = get_local_id(0) & (sharers - 1), teams = GROUP >> r->sharers;
    local uint *counts = scratch + (get_local_id(0) >> r->sharers);
    const Place at = place;
    const uint digits = 1 << r->digit_bits;
    uint rank = FORMULA(BITS).second;
    T found = 0;
    for (int shift = KEY_BITS - r->digit_bits; shift >= 0; shift -= r->digit_bits) {
        for (uint digit = sharer; digit < digits; digit += sharers) counts[digit * teams] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        FOR_EACH_MEMBER(
            const T digit = ((T)x.first ^ found) >> shift;
            if (digit < digits) GROUP == 1 ? counts[digit]++ : atomic_inc(counts + digit * teams);
        )
        barrier(CLK_LOCAL_MEM_FENCE);
        uint digit = 0;
        while (digit + 1 < digits && counts[digit * teams] <= rank) rank -= counts[digit++ * teams];
        found |= (T)digit << shift;
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    return found;
}
#else
// Each pass finds the next greater key and counts it, until those that are left are too few to win. `sharers` is a
// constant, 1 or the whole group, since work-items that meet at a barrier must make the same number of passes.
INLINE T commonest(BLOCK, local ulong *scratch, const uint sharers) {
    const uint item = get_local_id(0), sharer = item & (sharers - 1);
    T found = 0, least = 0;
    for (uint left = r->members, most = 0; left > most;) {
        T key = ~(T)0;
        uint count = 0;
        FOR_EACH_MEMBER(
            const T own = x.first;
            const bool counts = own >= least && own <= key;
            count = !counts ? count : own < key ? 1 : count + 1;
            key = counts ? own : key;
        )
        for (uint apart = sharers / 2; apart; apart /= 2) {
            scratch[2 * item] = key, scratch[2 * item + 1] = count;
            barrier(CLK_LOCAL_MEM_FENCE);
            const T other = scratch[2 * (item ^ apart)];
            if (other <= key) count = (other < key ? 0 : count) + scratch[2 * (item ^ apart) + 1], key = other;
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (count > most) most = count, found = key;
        left -= count && count < left ? count : left, least = key + 1;  // It ends even if a client changes its memory.
    }
    return found;
}
#endif

#define RANKING(name, find)                                                                                              \
    KERNEL name(ARGUMENTS(Ranking given), local ulong *scratch) {                                                        \
        BEGIN(given);                                                                                                    \
        const Ranking r = given;                                                                                         \
        const uint item = get_local_id(0);                                                                               \
        FOR_EACH_TILE(unit) for (uint round = 0; round < (GROUP == 1 ? r.rounds : 1); round++) {                         \
            const uint result = (unit * r.rounds + round) * (GROUP >> r.sharers) + (item >> r.sharers);                  \
            const Place place = LOCATE(min(result, r.results - 1));                                                      \
            const T found = find;                                                                                        \
            if (item % (1 << r.sharers) == 0 && result < r.results) *(global RESULT *)(dst + place.dst) = ending(found); \
        }                                                                                                                \
    }

#if IS_SELECTION
RANKING(selection, selected(sources, tables, &r, scalars, place, (local uint *)scratch))
#else
// PoCL 3.1 gets loops of uneven length wrong in a kernel that has barriers elsewhere, so these are two kernels.
RANKING(mode, commonest(sources, tables, &r, scalars, place, scratch, 1))
#if GROUP > 1
RANKING(shared_mode, commonest(sources, tables, &r, scalars, place, scratch, GROUP))
#endif
#endif
