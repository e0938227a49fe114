// The arithmetic of one reduction, for elements of SIZE bytes. reduction_tile.py explains the tile, and its two phases.
//
// METHOD is one of three. GREATEST serves min and max of every dtype: elements become unsigned keys, whose order is the
// wanted one. INTEGER_SUM is exact. FLOAT_SUM carries each addition's rounding error along, so its error does not grow
// with the count.

#ifndef REDUCTION_SHARED
#define REDUCTION_SHARED
#define GREATEST 0
#define INTEGER_SUM 1
#define FLOAT_SUM 2

typedef struct {
    ulong divisor;   // 1, or for a mean the elements in a block.
    ulong neutral;   // The bits of an element that changes nothing, repeated.
    ulong flip;      // Repeated likewise. A key is the element's bits, less these, plus `rotation`.
    ulong rotation;  // At the top of a lane. It takes NaNs past the end of the order to whichever end they belong.
    Format from, to;
    Divisor small_divisor;  // The same as `divisor`, if a mean's sum fits 31 bits.
    uint result_size;
} Arithmetic;

typedef struct {  // The grid is over the tiles of one part.
    Arithmetic arithmetic;
    Grid outer;       // The steps' axes after the first, and then the layers.
    long step_bytes;  // Along the first.
    long reach;       // The source's bytes, from its start.
    long ahead;       // On a CPU, how far to prefetch.
    long part_bytes;  // From one part's results to the next's.
    Divisor tiles, inner;       // The tiles of a part, and the steps along the first axis.
    uint steps, depth, layers;  // The steps in all, and in one part.
    uint batch;                 // On a CPU, the steps that one slot takes before the next has its turn.
    uint slots, slot_count;     // Table of src offset << 16 | elements << 8 | elements at the first axis's last step.
    uint aligned;               // On a GPU, whether slots are aligned words.
    uint fold_shift;            // So many neighbouring elements, as a power of 2, always belong to one result.
    uint members, member_count;  // Table of where the values of one result lie, from the first.
    uint owners, owner_count;    // Table of dst offset << 16 | first value, for the results of one pass.
    uint passes, pass_count;     // Table of what each pass adds to that.
    uint sharers;                // On a GPU, 2 to this power work-items share the members of one result.
    uint in_a_row;               // Whether a pass's results have one member each, and lie in a row like them.
} Reduce;

INLINE void store_bits(global uchar *to, ulong bits, uint size) {
    if (size == 1) *to = bits;
    else if (size == 2) *(global ushort *)to = bits;
    else if (size == 4) *(global uint *)to = bits;
    else *(global ulong *)to = bits;
}

// Moving signed elements up by an even number makes their sum unsigned, and rounds the same way.
INLINE uint small_mean(int total, const Arithmetic *r) {
    const uint count = r->small_divisor.value, sum = total + count * r->from.sign, mean = quotient(sum, r->small_divisor);
    return mean + (2 * (sum - mean * count) + (mean & 1) > count) - r->from.sign;
}

// Writes an exact sum, high * 2^32 + low, as the result wants it.
static inline void finish_integer(global uchar *to, long high, ulong low, const Arithmetic *r) {
    if (r->to.kind <= SIGNED && r->divisor == 1) {
        store_bits(to, ((ulong)high << 32) + low, r->result_size);
        return;
    }
    high += low >> 32, low &= 0xFFFFFFFF;
    const bool negative = high < 0;
    const ulong upper = negative ? -high - (low != 0) : high, lower = negative ? (uint)-low : low;
    if (r->to.kind <= SIGNED) {
        const ulong above = upper / r->divisor, rest = ((upper - above * r->divisor) << 32) + lower, below = rest / r->divisor;
        const ulong mean = (above << 32) + below + (2 * (rest - below * r->divisor) + (below & 1) > r->divisor);
        store_bits(to, negative ? -mean : mean, r->result_size);
    } else if (r->result_size == 4) {
        const float mean = ((float)upper * 0x1p32f + (float)lower) / (float)r->divisor;
        *(global float *)to = negative ? -mean : mean;
    } else {
#if FLOAT64
        const double mean = ((double)upper * 0x1p32 + (double)lower) / (double)r->divisor;
        *(global double *)to = negative ? -mean : mean;
#endif
    }
}
#endif

// A lane accumulates in a SUM, and some methods in an `extra` beside it. Those settle into a VALUE, and a result's
// values add up to a TOTAL.
#undef SUM
#undef VALUE
#undef TOTAL
#undef SETTLE
#undef MERGE
#undef BEGIN
#undef ADD_TOTALS
#undef SHIFT
#define SHIFT (SIZE < 4 ? 32 - 8 * SIZE : 0)  // An element comes at the top of its lane, with anything under it.
#if METHOD == GREATEST
#define SUM LANE
#define VALUE LANE
#define TOTAL LANE
#define MERGE(a, b) ((a) > (b) ? (a) : (b))
#elif METHOD == FLOAT_SUM && SIZE == 8
#define SUM double
#define VALUE double
#define TOTAL double
#elif METHOD == FLOAT_SUM
#define SUM float
#define VALUE float
#define TOTAL float2
#define SETTLE(sum, extra) ((sum) - (sum) == 0.0f ? (sum) + (extra) : (sum))  // The error of an infinite sum is NaN.
#define BEGIN(value) (float2)(value, 0)
#define ADD_TOTALS(a, b) (float2)(a.x + b.x, a.y + b.y + ((a.x - (a.x + b.x)) + b.x))
#elif SIZE == 8
#define SUM long
#define VALUE long2
#define TOTAL long2
#define SETTLE(sum, extra) (long2)(sum, extra)  // They are the sums of the low halves and of the high ones.
#elif SIZE == 4
#define SUM long
#define VALUE long
#define TOTAL long
#else
#define SUM int
#define VALUE int
#define TOTAL long
#endif
#ifndef MERGE
#define MERGE(a, b) ((a) + (b))
#endif
#ifndef SETTLE
#define SETTLE(sum, extra) (sum)
#endif
#ifndef BEGIN
#define BEGIN(value) (TOTAL)(value)
#define ADD_TOTALS MERGE
#endif

// The elements have been flipped.
INLINE void SIZED(accumulate)(V(SUM) *sum, V(SUM) *extra, V(LANE) x, const Arithmetic *r) {
#if METHOD == GREATEST
    // A negative float's magnitude counts downwards.
    const int top = 8 * sizeof(LANE) - 1;
    if (r->from.kind > SIGNED) x = (x ^ ((LANE)0 - ((x ^ (LANE)r->flip) >> top)) >> 1) + (LANE)r->rotation;
    *sum = MERGE(*sum, x);
#elif METHOD == FLOAT_SUM && SIZE == 8
    *sum += AS(double, x);
#elif METHOD == FLOAT_SUM
#if SIZE == 4
    const V(float) value = AS(float, x);
#else
    const V(float) value = WIDE(decode)(x >> SHIFT, &r->from, SIZE);
#endif
    const V(float) rounded = *sum + value;
    *extra += (*sum - rounded) + value;
    *sum = rounded;
#elif SIZE == 8
    *sum += AS(long, x & 0xFFFFFFFFUL);
    *extra += r->from.kind == SIGNED ? AS(long, x) >> 32 : AS(long, x >> 32);
#else
    if (r->from.kind == SIGNED) {
        *sum += TO(SUM, AS(int, x) >> SHIFT);
    } else if (SIZE > 1 || r->from.kind == UNSIGNED) {
        *sum += TO(SUM, x >> SHIFT);
    } else {
        *sum += TO(SUM, x >> SHIFT != 0u ? ALL(uint, 1) : ALL(uint, 0));
    }
#endif
}

INLINE void SIZED(restart)(V(SUM) *sum, V(SUM) *extra, const Arithmetic *r) {
    *sum = *extra = 0;
    if (METHOD == GREATEST) SIZED(accumulate)(sum, extra, ALL(LANE, r->neutral ^ r->flip), r);
}

INLINE void SIZED(finish)(global uchar *to, TOTAL total, const Arithmetic *r) {
#if METHOD == GREATEST
    LANE bits = (total - (LANE)r->rotation) ^ (LANE)r->flip;
    if (r->from.kind > SIGNED) bits ^= ((LANE)0 - (bits >> (8 * sizeof(LANE) - 1))) >> 1;
    *(global ELEMENT *)to = bits >> SHIFT;
#elif METHOD == FLOAT_SUM && SIZE == 8
    *(global double *)to = total / (double)r->divisor;
#elif METHOD == FLOAT_SUM
    const float mean = SETTLE(total.x, total.y) / (float)r->divisor;
    if (r->result_size == 4) *(global float *)to = mean;
    else if (r->result_size == 2) *(global ushort *)to = encode_1(mean, &r->to, 2);
    else *to = encode_1(mean, &r->to, 1);
#elif SIZE == 8
    finish_integer(to, total.y, total.x, r);
#else
    if (SIZE <= 2 && r->small_divisor.value) {
        *(global ELEMENT *)to = small_mean(total, r);
    } else {
        finish_integer(to, total >> 32, total & 0xFFFFFFFF, r);
    }
#endif
}
