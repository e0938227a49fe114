// NumPy's functions of floats in lanes of type T, where OpenCL has none or its own differs. U has T's size.

#define ZERO ALL(T, 0)
#define ONE ALL(T, 1)
#define SIGN_BIT ((U)1 << (8 * sizeof(U) - 1))

// For AVX-512, LLVM miscompiles a choice between `(a & ~mask) | (b & mask)` and one of its operands. This form is safe.
INLINE V(T) TYPED(copysign)(V(T) a, V(T) b) { return AS(T, (AS(U, a) | SIGN_BIT) & (AS(U, b) | ~SIGN_BIT)); }

// NVIDIA follows every division and root with a branch for extreme values, so neighbouring elements cannot overlap.
// In a hurry, these take the same steps as it does for ordinary values, and for any other they set `doubts`. The part
// that depends only on the divisor is then shared by all its quotients.
INLINE V(T) TYPED(divide)(V(T) a, V(T) b, const bool hurries, bool *doubts) {
#if AMPERE && !IS_DOUBLE
    if (hurries) {
        float rough;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(b));
        const float inverse = fma(rough, fma(-b, rough, 1.0f), rough), near = a * inverse;
        const bool is_tiny = rotate(as_uint(a), 1u) - 1 < as_uint(0x1p-60f) << 1;  // So is -0, but not 0.
        *doubts |= is_tiny | (fabs(a) > 0x1p60f) | (fabs(b) + fabs(rough) > 0x1p60f);
        return fma(inverse, fma(-b, near, a), near);
    }
#endif
    return a / b;
}

INLINE V(T) TYPED(sqrt)(V(T) a, const bool hurries, bool *doubts) {
#if AMPERE && !IS_DOUBLE
    if (hurries) {
        float inverse;
        asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(a + FLT_MIN));
        const float near = a * inverse;
        *doubts |= ((as_uint(a) << 1) - 1 < as_uint(0x1p-100f) << 1) | (a == INFINITY);
        return fma(fma(-near, near, a), 0.5f * inverse, near);
    }
#endif
    return BUILTIN(T, sqrt, a);
}

// A NaN wins.
#if AMPERE && !IS_DOUBLE
#define EXTREME_OF(name, sign, instruction) \
    INLINE T WIDE(GLUE(name##_, T))(T a, T b) { asm(instruction ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
#define EXTREME_OF(name, sign, instruction) \
    INLINE V(T) WIDE(GLUE(name##_, T))(V(T) a, V(T) b) { return a sign b || a != a ? a : b; }
#endif
EXTREME_OF(maximum, >, "max")
EXTREME_OF(minimum, <, "min")

INLINE V(T) TYPED(remainder)(V(T) a, V(T) b) {
    const V(T) rest = BUILTIN2(T, fmod, a, b);
    return rest == ZERO ? TYPED(copysign)(ZERO, b) : (b < ZERO) != (rest < ZERO) ? rest + b : rest;
}

// The quotient of what is left without the remainder is nearly whole, and is snapped to that number.
INLINE V(T) TYPED(floor_divide)(V(T) a, V(T) b) {
    const V(T) rest = BUILTIN2(T, fmod, a, b), plain = a / b;
    const V(T) nearly = (a - rest) / b - (rest != ZERO && (b < ZERO) != (rest < ZERO) ? ONE : ZERO);
    const V(T) under = SIMPLE(T, floor, nearly), whole = nearly - under > (T)0.5f ? under + ONE : under;
    return b == ZERO ? plain : nearly == ZERO ? TYPED(copysign)(ZERO, plain) : whole;
}

INLINE V(T) TYPED(power)(V(T) a, V(T) b) {
#if WIDTH > 1 && FLOAT64 && !IS_DOUBLE  // PoCL's own takes three times as long as this.
    const V(double) base = TO(double, SIMPLE(T, fabs, a)), exponent = BUILTIN(double, log2, base) * TO(double, b);
    const V(T) magnitude = SIMPLE(T, fabs, a) == ONE && b == b ? ONE : TO(T, BUILTIN(double, exp2, exponent));
    const V(T) whole = SIMPLE(T, trunc, b), halved = b * 0.5f;
    const V(T) usual = b == whole && halved != SIMPLE(T, trunc, halved) ? TYPED(copysign)(magnitude, a) : magnitude;
    return a == ONE || b == ZERO ? ONE : a < ZERO && a > -INFINITY && b != whole ? ALL(T, NAN) : usual;
#else
    return BUILTIN2(T, pow, a, b);
#endif
}

// PoCL 3.0 gets a vector's small angles wrong if it also has a large one, so such a vector goes lane by lane.
#define CIRCULAR(name)                                                                    \
    INLINE V(T) WIDE(GLUE(name##_, T))(V(T) a) {                                  \
        const V(int) large = TRUTH(SIMPLE(T, fabs, a) < (T)0x1p22f) ^ 1;                  \
        int any_large = 0;                                                                \
        UNROLLED for (int k = 0; k < WIDTH; k++) any_large |= LANE(int, large, k);        \
        if (WIDTH == 1 || !any_large) return BUILTIN(T, name, a);                         \
        V(T) each = a;                                                                    \
        _Pragma("unroll 1") for (int k = 0; k < WIDTH; k++) ((T *)&each)[k] = name(LANE(T, each, k)); \
        return each;                                                                      \
    }
CIRCULAR(sin)
CIRCULAR(cos)
CIRCULAR(tan)

// All lanes have the same exponent. NumPy gives these few exactly.
INLINE V(T) TYPED(power_by)(V(T) a, V(T) b) {
    const T exponent = LANE(T, b, 0);
    if (exponent == 2) return a * a;
    if (exponent == 1) return a;
    if (exponent == -1) return ONE / a;
    return exponent == 0.5f ? BUILTIN(T, sqrt, a) : TYPED(power)(a, b);
}

INLINE V(T) TYPED(logaddexp)(V(T) a, V(T) b) {
    const V(T) apart = a == b ? ZERO : a > b ? b - a : a - b, share = BUILTIN(T, exp, apart);
    return (a > b ? a : b) + BUILTIN(T, log1p, share);
}

INLINE V(T) TYPED(logaddexp2)(V(T) a, V(T) b) {
    const V(T) apart = a == b ? ZERO : a > b ? b - a : a - b, share = BUILTIN(T, exp2, apart);
    return (a > b ? a : b) + BUILTIN(T, log1p, share) * LOG2_E;
}

// Zero for a NaN, and otherwise the nearest value within the bounds.
INLINE V(T) TYPED(bounded)(V(T) a, T low, T high) {
    return low == 0 ? CLAMP(a, ZERO, ALL(T, high)) : a == a ? CLAMP(a, ALL(T, low), ALL(T, high)) : ZERO;
}

#if IS_DOUBLE
// A float that a narrower one is rounded from, as in integers.cl. Only zero may become zero.
INLINE V(float) TYPED(sticky)(V(T) a) {
    const V(ulong) sign = AS(ulong, a) & SIGN_BIT, magnitude = AS(ulong, a) ^ sign;
    const V(ulong) kept = magnitude << 25 != 0UL ? (magnitude >> 39 | 1UL) << 39 : magnitude;
    const ulong tiny = as_ulong(0x1p-140);
    return TO(float, AS(double, sign | (magnitude - 1UL < tiny ? ALL(ulong, tiny) : kept)));
}
#endif

#undef CIRCULAR
#undef EXTREME_OF
#undef ZERO
#undef ONE
#undef SIGN_BIT
