// The arithmetic of one reduction, of values in lanes of type T. reduction_tile.py explains the tile and its phases.
//
// Lanes accumulate in `Sums`. Each settles into a `Value`, and a result's values merge into a `Total`. What that comes
// to is handed to the generated `ending`, which gives it the result's dtype. Lanes that are not `valid` count for nothing.

typedef struct {
    ulong divisor;          // 1, or for a mean the elements in a block.
    ulong ddof;             // The bits of a double.
    Divisor small_divisor;  // The same as `divisor`, if an integer mean's sum fits 31 bits.
    uint bias;              // An even number that makes its elements unsigned, which rounds the same way.
} Finish;

#define IS_NUMBER(x) TRUTH((x) == (x))

#if ACCUMULATOR == EXTREME  // The greatest, or the least.
typedef struct { V(T) best; } Sums;
typedef T Value, Total;
#if IS_LEAST
#define BEATS(x, best) ((x) < (best))
#else
#define BEATS(x, best) ((x) > (best))
#endif
#if !IS_FLOAT
#define BETTER(x, best) (BEATS(x, best) ? (x) : (best))
#elif AMPERE && IS_SINGLE
#define BETTER(x, best) \
    (SKIPS_NAN ? (IS_LEAST ? fmin(x, best) : fmax(x, best)) : IS_LEAST ? minimum_float_1(x, best) : maximum_float_1(x, best))
#elif SKIPS_NAN
#define BETTER(x, best) (BEATS(x, best) || (best) != (best) ? (x) : (best))
#else
#define BETTER(x, best) (BEATS(x, best) || (x) != (x) ? (x) : (best))
#endif
INLINE Sums begin(void) { return (Sums){ALL(T, NEUTRAL)}; }
INLINE void accumulate(Sums *sums, Values x, V(int) valid) {
    sums->best = WHERE(T, valid, BETTER(x.first, sums->best), sums->best);
}
INLINE Value settle(const Sums *sums, int k) { return LANE(T, sums->best, k); }
INLINE Total merge(Total a, Total b) { return BETTER(a, b); }
INLINE Total outcome(Total total, const Finish *f) { return total; }

#elif ACCUMULATOR == FIRST_GREATEST  // Of unsigned keys. The second value is a position, of the same type.
typedef struct { V(T) key, position; } Sums;
typedef GLUE(T, 2) Value, Total;
INLINE Sums begin(void) { return (Sums){ALL(T, 0), ALL(T, UINT_MAX)}; }
INLINE void accumulate(Sums *sums, Values x, V(int) valid) {
#if GROUP > 1 && IS_SINGLE  // A GPU compares two words at once.
    const int better = valid & (upsample((uint)x.first, sums->position) > upsample(sums->key, (uint)x.second));
#else
    const V(int) better = valid & TRUTH(x.first > sums->key || (x.first == sums->key && x.second < sums->position));
#endif
    sums->key = WHERE(T, better, x.first, sums->key), sums->position = WHERE(T, better, x.second, sums->position);
}
INLINE Value settle(const Sums *sums, int k) { return (Value)(LANE(T, sums->key, k), LANE(T, sums->position, k)); }
INLINE Total merge(Total a, Total b) { return a.x > b.x || (a.x == b.x && a.y < b.y) ? a : b; }
INLINE long outcome(Total total, const Finish *f) { return SKIPS_NAN && !total.x ? -1 : (long)total.y; }

#elif ACCUMULATOR == FLOAT_SUM  // Each addition's rounding error is carried along, so it does not grow with the count.
typedef struct { V(T) sum, error; } Sums;
typedef T Value;
typedef GLUE(T, 2) Total;
#define CORRECTED(sum, error) ((sum) - (sum) == 0 ? (sum) + (error) : (sum))  // The error of an infinite sum is NaN.
#define MERGE_VALUES(a, b) ((a) + (b))
#define TOTAL_OF(value) (Total)(value, 0)
INLINE Sums begin(void) { return (Sums){0}; }
INLINE void accumulate(Sums *sums, Values x, V(int) valid) {
    const V(T) value = WHERE(T, SKIPS_NAN ? valid & IS_NUMBER(x.first) : valid, x.first, ALL(T, 0)), rounded = sums->sum + value;
    if (sizeof(T) == 4) sums->error += (sums->sum - rounded) + value;
    sums->sum = rounded;
}
INLINE Value settle(const Sums *sums, int k) { return CORRECTED(LANE(T, sums->sum, k), LANE(T, sums->error, k)); }
INLINE Total merge(Total a, Total b) { return (Total)(a.x + b.x, a.y + b.y + ((a.x - (a.x + b.x)) + b.x)); }
INLINE T outcome(Total total, const Finish *f) { return CORRECTED(total.x, total.y) / (T)f->divisor; }

#elif ACCUMULATOR == MOMENTS
// A lane sums the differences from its first value, and their squares, so data far from zero loses nothing. A total is
// the count, that pivot, the sum of the differences from it, and the sum of the squared deviations from the mean.
typedef struct { V(double) count, pivot, sum, squares; } Sums;
typedef double4 Value, Total;
INLINE Sums begin(void) { return (Sums){0}; }
INLINE void accumulate(Sums *sums, Values x, V(int) valid) {
    if (SKIPS_NAN) valid &= IS_NUMBER(x.first);
    const V(int) is_first = valid & TRUTH(sums->count == 0.0 && SIMPLE(double, fabs, x.first) <= DBL_MAX);
    sums->pivot = WHERE(double, is_first, x.first, sums->pivot);
    const V(double) difference = WHERE(double, valid, x.first - sums->pivot, ALL(double, 0));
    sums->count += WHERE(double, valid, ALL(double, 1), ALL(double, 0));
    sums->sum += difference, sums->squares += difference * difference;
}
INLINE Value settle(const Sums *sums, int k) {
    const double count = LANE(double, sums->count, k), sum = LANE(double, sums->sum, k);
    const double deviations = LANE(double, sums->squares, k) - sum / count * sum;
    return (Value)(count, LANE(double, sums->pivot, k), sum, deviations < 0 || count == 0 ? 0 : deviations);
}
INLINE Total merge(Total a, Total b) {
    if (a.x == 0 || b.x == 0) return a.x == 0 ? b : a;
    const double count = a.x + b.x, shift = b.y - a.y, apart = shift + (b.z * a.x - a.z * b.x) / (a.x * b.x);
    return (Total)(count, a.y, a.z + b.z + shift * b.x, a.w + b.w + apart * (a.x * b.x / count) * apart);
}
INLINE double outcome(Total total, const Finish *f) {
    if (IS_MEAN) return total.y + total.z / total.x;
    const double freedom = total.x - as_double(f->ddof);
    return freedom > 0 ? total.w / freedom : SKIPS_NAN ? NAN : total.w / 0.0;
}

#else  // An exact sum of integers, or their mean.
#if ACCUMULATOR == LONG_SUM  // A total is high * 2^32 + low.
typedef struct { V(long) low, high; } Sums;
typedef long2 Value, Total;
#define HALVES(total) total
INLINE void accumulate(Sums *sums, Values x, V(int) valid) {
    const V(T) value = WHERE(T, valid, x.first, ALL(T, 0));
    sums->low += AS(long, value) & 0xFFFFFFFFL, sums->high += AS(long, value >> 32);
}
INLINE Value settle(const Sums *sums, int k) { return (Value)(LANE(long, sums->low, k), LANE(long, sums->high, k)); }
INLINE Total merge(Total a, Total b) { return (Total)((a.x + b.x) & 0xFFFFFFFFL, a.y + b.y + ((a.x + b.x) >> 32)); }
#else  // Narrow integers add up in an int, for as long as one part lasts. Wider ones wrap around in a ulong.
typedef struct { V(T) sum; } Sums;
typedef T Value;
typedef ulong Total;
#define HALVES(total) (long2)(total & 0xFFFFFFFF, (long)total >> 32)
#define MERGE_VALUES(a, b) ((a) + (b))
INLINE void accumulate(Sums *sums, Values x, V(int) valid) { sums->sum += WHERE(T, valid, x.first, ALL(T, 0)); }
INLINE Value settle(const Sums *sums, int k) { return LANE(T, sums->sum, k); }
INLINE Total merge(Total a, Total b) { return a + b; }
#endif
INLINE Sums begin(void) { return (Sums){0}; }

#if IS_FLOAT
INLINE double outcome(Total total, const Finish *f) {
    const long2 halves = HALVES(total);
    return ((double)halves.y * 0x1p32 + (double)halves.x) / (double)f->divisor;
}
#elif !IS_MEAN
INLINE ulong outcome(Total total, const Finish *f) { return total; }
#else
static inline ulong exact_mean(long2 halves, ulong divisor) {
    const long high = halves.y + (halves.x >> 32), low = halves.x & 0xFFFFFFFF;
    const ulong upper = high < 0 ? -high - (low != 0) : high, lower = high < 0 ? (uint)-low : low;
    const ulong above = upper / divisor, rest = ((upper - above * divisor) << 32) + lower, below = rest / divisor;
    const ulong mean = (above << 32) + below + (2 * (rest - below * divisor) + (below & 1) > divisor);
    return high < 0 ? -mean : mean;
}

INLINE ulong outcome(Total total, const Finish *f) {
#if ACCUMULATOR != LONG_SUM
    if (f->small_divisor.value) {
        const uint count = f->small_divisor.value, sum = total + count * f->bias, mean = quotient(sum, f->small_divisor);
        return (int)(mean + (2 * (sum - mean * count) + (mean & 1) > count) - f->bias);
    }
#endif
    return exact_mean(HALVES(total), f->divisor);
}
#endif
#endif

#ifndef MERGE_VALUES
#define MERGE_VALUES merge
#endif
#ifndef TOTAL_OF
#define TOTAL_OF(value) (Total)(value)
#endif

INLINE void finish(global uchar *to, Total total, const Finish *f) { *(global RESULT *)to = ending(outcome(total, f)); }
