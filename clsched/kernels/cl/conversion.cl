// One conversion of WIDTH elements from SOURCE_SIZE bytes to SIZE bytes, each at the bottom of a lane.
//
// The two dtypes and the formula are run-time arguments, so that a GPU can build every conversion before it serves.
// All work-items take the same branches, and each branch covers a whole vector, so they cost little.

#ifndef CONVERSION_SHARED
#define CONVERSION_SHARED
enum { NO_FORMULA, RESCALE, DEQUANTIZE, QUANTIZE };

typedef struct {
    Format from, to;
    uint formula;
    uint wide;              // Whether it works in double.
    uint rounds;            // Whether it rounds to an integer rather than truncate, and stops at a float8's limits.
    uint low[2], high[2];   // Those limits, or an integer's, as a float in the first half or as a double.
    uint terms, last_term;  // The table of the formula's (a, b) pairs, and the number of its last.
    uint unused;
} Conversion;

// Applies the formula to x, with one pair of terms for all lanes or, if they `vary`, with each lane's own.
#define APPLY_FORMULA(type, x)                                                                       \
    if (c->formula) {                                                                                \
        const LANES(uint) numbers = {term};                                                          \
        LANES(type) a, b;                                                                            \
        if (vary) {                                                                                  \
            EACH_LANE(k) {                                                                           \
                const uint number = numbers.at[k] < c->last_term ? numbers.at[k] : c->last_term;     \
                const type##2 pair = TABLE(type##2, c->terms)[number];                               \
                a.at[k] = pair.x, b.at[k] = pair.y;                                                  \
            }                                                                                        \
        } else {                                                                                     \
            const type##2 pair = TABLE(type##2, c->terms)[numbers.at[0]];                            \
            a.all = pair.x, b.all = pair.y;                                                          \
        }                                                                                            \
        if (c->formula == RESCALE) {                                                                 \
            x = x * a.all + b.all;                                                                   \
        } else if (c->formula == DEQUANTIZE) {                                                       \
            x = (x - b.all) * a.all;                                                                 \
        } else {                                                                                     \
            x = x / a.all;                                                                           \
            x = (c->to.kind <= SIGNED ? RINT(x) : x) + b.all;                                        \
        }                                                                                            \
    }

// Keeps the high bits, and of the low ones only whether any is set. Rounding that later gives what rounding the
// original would, whereas rounding twice might not.
#define STICKY(bits, low) (((bits) & ((1UL << low) - 1)) != 0UL ? ((bits) >> low | 1UL) << low : (bits))
#endif

#if SOURCE_SIZE == 8
#define SOURCE ulong
#else
#define SOURCE uint
#endif
#if SIZE == 8
#define RESULT ulong
#else
#define RESULT uint
#endif
#define OWN(name) WIDE(SIZED(name))

INLINE V(long) OWN(extend)(V(SOURCE) bits, const Format *f) {
#if SOURCE_SIZE == 8
    return AS(long, bits);
#elif SOURCE_SIZE == 4
    return f->kind == SIGNED ? TO(long, AS(int, bits)) : TO(long, bits);
#else
    if (SOURCE_SIZE == 1 && f->kind == BOOLEAN) bits = bits != 0u ? ALL(uint, 1) : ALL(uint, 0);
    return TO(long, AS(int, (bits ^ f->sign) - f->sign));
#endif
}

INLINE V(float) OWN(to_float)(V(SOURCE) bits, const Conversion *c) {
#if SOURCE_SIZE <= 2
    return WIDE(decode)(bits, &c->from, SOURCE_SIZE);
#else
#if SOURCE_SIZE == 4
    if (c->from.kind == PLAIN_FLOAT) return AS(float, bits);
#endif
    const V(long) value = OWN(extend)(bits, &c->from);
    const V(long) sign = c->from.kind == SIGNED ? value >> 63 : ALL(long, 0);
    V(ulong) magnitude = (AS(ulong, value) ^ AS(ulong, sign)) - AS(ulong, sign);
    if (SIZE <= 2 && !c->formula) {  // It is rounded again, so it must fit a float exactly, with ten bits or more.
        magnitude = magnitude >> 52 != 0UL   ? STICKY(magnitude, 40)
                    : magnitude >> 38 != 0UL ? STICKY(magnitude, 28)
                    : magnitude >> 24 != 0UL ? STICKY(magnitude, 14)
                                             : magnitude;
    }
    return AS(float, AS(uint, TO(float, magnitude)) | (TO(uint, sign) & 0x80000000u));
#endif
}

// From a float to anything but a double.
INLINE V(RESULT) OWN(from_float)(V(float) x, const Conversion *c, const float low, const float high) {
    if (SIZE == 1 && c->to.kind == BOOLEAN) return TO(RESULT, (AS(uint, x) << 1) != 0u ? ALL(uint, 1) : ALL(uint, 0));
    if (SIZE == 8 || c->to.kind <= SIGNED) {
        x = x == x ? x : ALL(float, 0);
        const V(float) bounded = CLAMP(x, ALL(float, low), ALL(float, high));
#if SIZE <= 2
        return c->rounds ? AS(uint, bounded + 0x1.8p23f) : AS(uint, TO(int, bounded));
#else
        // `high` is the last float under the integer's limit, which itself is none.
        const RESULT most = c->to.kind == SIGNED ? (RESULT)-1 >> 1 : (RESULT)-1;
        const V(RESULT) whole = c->to.kind == SIGNED ? TO(RESULT, TO(long, bounded)) : TO(RESULT, bounded);
        return TO(RESULT, x > high ? ALL(uint, 1) : ALL(uint, 0)) != (RESULT)0 ? ALL(RESULT, most) : whole;
#endif
    }
#if SIZE <= 2
    if (SIZE == 1 && c->rounds) x = x < low ? ALL(float, low) : x > high ? ALL(float, high) : x;
    return WIDE(encode)(x, &c->to, SIZE);
#else
    return TO(RESULT, AS(uint, x));
#endif
}

#if FLOAT64 && (SOURCE_SIZE >= 4 || SIZE >= 4)
INLINE V(RESULT) OWN(convert_wide)(V(SOURCE) bits, const Conversion *c, global const uchar *tables,
                                   V(uint) term, bool vary) {
    V(double) x;
#if SOURCE_SIZE == 8
    x = c->from.kind == SIGNED ? TO(double, AS(long, bits)) : c->from.kind == UNSIGNED ? TO(double, bits) : AS(double, bits);
#elif SOURCE_SIZE == 4
    x = c->from.kind == SIGNED     ? TO(double, AS(int, bits))
        : c->from.kind == UNSIGNED ? TO(double, bits)
                                   : TO(double, AS(float, bits));
#else
    x = TO(double, WIDE(decode)(bits, &c->from, SOURCE_SIZE));
#endif
    APPLY_FORMULA(double, x)
    const double low = as_double((ulong)c->low[1] << 32 | c->low[0]), high = as_double((ulong)c->high[1] << 32 | c->high[0]);
    if (c->to.kind == UNSIGNED || c->to.kind == SIGNED) {
        x = x == x ? (c->rounds ? RINT(x) : x) : ALL(double, 0);
        const V(double) bounded = CLAMP(x, ALL(double, low), ALL(double, high));
#if SIZE == 8
        if (c->to.kind == SIGNED) return x > high ? ALL(ulong, LONG_MAX) : AS(ulong, TO(long, bounded));
        return x > high ? ALL(ulong, ULONG_MAX) : TO(ulong, bounded);
#else
        return TO(uint, AS(ulong, (c->rounds ? bounded : TRUNC(bounded)) + 0x1.8p52));
#endif
    }
#if SIZE == 8
    return AS(ulong, x);
#else
    if (SIZE <= 2) {  // It is rounded again, so it must fit a float exactly, and only zero may become zero.
        const V(ulong) sign = AS(ulong, x) & 1UL << 63, magnitude = AS(ulong, x) ^ sign;
        const ulong tiny = as_ulong(0x1p-140);
        x = AS(double, sign | (magnitude - 1UL < tiny ? ALL(ulong, tiny) : STICKY(magnitude, 39)));
    }
    return OWN(from_float)(TO(float, x), c, low, high);
#endif
}
#endif

// Only the low SIZE bytes of the result's lanes count.
INLINE V(RESULT) OWN(convert)(V(SOURCE) bits, const Conversion *c, global const uchar *tables, V(uint) term,
                              bool vary) {
#if FLOAT64 && (SOURCE_SIZE >= 4 || SIZE >= 4)
    if (c->wide) return OWN(convert_wide)(bits, c, tables, term, vary);
#endif
    if (c->from.kind <= SIGNED && c->to.kind <= SIGNED && !c->formula) {
        if (SIZE == 1 && c->to.kind == BOOLEAN) return TO(RESULT, bits != (SOURCE)0 ? ALL(SOURCE, 1) : ALL(SOURCE, 0));
        return TO(RESULT, OWN(extend)(bits, &c->from));
    }
    V(float) x = OWN(to_float)(bits, c);
    APPLY_FORMULA(float, x)
    return OWN(from_float)(x, c, as_float(c->low[0]), as_float(c->high[0]));
}

#if GROUP > 1
// Stores the lanes as one aligned word.
INLINE void OWN(store_lanes)(global uchar *to, V(RESULT) result) {
#if SIZE >= 4
    *(global V(RESULT) *)to = result;
#else
    const LANES(uint) lanes = {result};
    uint parts[4] = {0, 0, 0, 0};
    EACH_LANE(k) parts[k * SIZE / 4] |= (lanes.at[k] & ((1u << 8 * SIZE) - 1)) << k * SIZE % 4 * 8;
    if (WIDTH * SIZE == 2) *(global ushort *)to = parts[0];
    if (WIDTH * SIZE == 4) *(global uint *)to = parts[0];
    if (WIDTH * SIZE == 8) *(global uint2 *)to = (uint2)(parts[0], parts[1]);
    if (WIDTH * SIZE == 16) *(global uint4 *)to = (uint4)(parts[0], parts[1], parts[2], parts[3]);
#endif
}
#endif

#undef SOURCE
#undef RESULT
