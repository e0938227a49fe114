// NumPy's functions of integers in lanes of type T, where OpenCL's operators differ or may trap. U is T without a sign.
// A narrower dtype is cut to its size afterwards.

#define ZERO ALL(T, 0)
#define ONE ALL(T, 1)

INLINE V(T) TYPED(negative)(V(T) a) { return AS(T, ALL(U, 0) - AS(U, a)); }
INLINE V(T) TYPED(absolute)(V(T) a) { return a < ZERO ? TYPED(negative)(a) : a; }

// Dividing the least integer by -1 would trap, as dividing by zero does.
INLINE V(T) TYPED(safe_divisor)(V(T) b) { return TYPED(absolute)(b) == ONE || b == ZERO ? ONE : b; }

// A CPU has no vector instruction for it, but wider floats give it exactly. `size` is the dtype's.
INLINE V(T) TYPED(divide)(V(T) a, V(T) by, const int size) {
    if (WIDTH > 1 && size <= 2) return TO(T, TO(float, a) / TO(float, by));
#if FLOAT64
    if (WIDTH > 1 && size == 4) return TO(T, TO(double, a) / TO(double, by));
#endif
    return a / by;
}

INLINE V(T) TYPED(fmod)(V(T) a, V(T) b, const int size) {
    const V(T) by = TYPED(safe_divisor)(b);
    return a - TYPED(divide)(a, by, size) * by;
}

INLINE V(T) TYPED(remainder)(V(T) a, V(T) b, const int size) {
    const V(T) rest = TYPED(fmod)(a, b, size);
    return rest + (rest != ZERO && (rest ^ b) < ZERO ? b : ZERO);
}

INLINE V(T) TYPED(floor_divide)(V(T) a, V(T) b, const int size) {
    const V(T) by = TYPED(safe_divisor)(b), truncated = TYPED(divide)(a, by, size), rest = a - truncated * by;
    const V(T) floored = truncated - (rest != ZERO && (rest ^ b) < ZERO ? ONE : ZERO);
    return b == ZERO ? ZERO : by != b ? TYPED(negative)(a) : floored;
}

// OpenCL takes the count of a shift modulo the width.
INLINE V(T) TYPED(left_shift)(V(T) a, V(T) b) {
    return AS(U, b) < ALL(U, 8 * sizeof(T)) ? AS(T, AS(U, a) << AS(U, b)) : ZERO;
}

INLINE V(T) TYPED(right_shift)(V(T) a, V(T) b) {
    return AS(U, b) < ALL(U, 8 * sizeof(T)) ? a >> b : a < ZERO ? ~ZERO : ZERO;
}

INLINE bool TYPED(any)(V(U) a) {
    U all = 0;
    UNROLLED for (int k = 0; k < WIDTH; k++) all |= LANE(U, a, k);
    return all != 0;
}

// A negative power is the whole part of its true value.
INLINE V(T) TYPED(power)(V(T) a, V(T) b) {
    V(U) result = 1, base = AS(U, a);
    for (V(U) left = AS(U, b < ZERO ? b & ONE : b); TYPED(any)(left); left >>= 1, base *= base) {
        result *= (left & (U)1) != (U)0 ? base : ALL(U, 1);
    }
    return b < ZERO && TYPED(absolute)(a) != ONE ? ZERO : AS(T, result);
}

INLINE V(T) TYPED(gcd)(V(T) a, V(T) b) {
    V(U) x = AS(U, TYPED(absolute)(a)), y = AS(U, TYPED(absolute)(b));
    while (TYPED(any)(y)) {
        const V(U) rest = x % (y == (U)0 ? ALL(U, 1) : y);
        x = y == (U)0 ? x : y;
        y = rest;
    }
    return AS(T, x);
}

INLINE V(T) TYPED(lcm)(V(T) a, V(T) b) {
    const V(U) common = AS(U, TYPED(gcd)(a, b));
    return AS(T, AS(U, TYPED(absolute)(a)) / (common == (U)0 ? ALL(U, 1) : common) * AS(U, TYPED(absolute)(b)));
}

INLINE V(int) TYPED(bitwise_count)(V(T) a) {
    const U ones = ~(U)0;
    V(U) x = AS(U, TYPED(absolute)(a));
    x -= x >> 1 & ones / 3;
    x = (x & ones / 5) + (x >> 2 & ones / 5);
    return TO(int, ((x + (x >> 4)) & ones / 17) * (ones / 255) >> (int)(8 * sizeof(U) - 8));
}

// A float that a narrower one is rounded from. It keeps ten high bits or more, and of the others only whether any is
// set. Rounding that gives what rounding the integer would, whereas rounding twice might not.
INLINE V(float) TYPED(sticky)(V(T) a) {
    V(ulong) x = TO(ulong, AS(U, TYPED(absolute)(a)));
    const V(ulong) low = x >> 52 != 0UL ? ALL(ulong, 40) : x >> 38 != 0UL ? ALL(ulong, 28) : x >> 24 != 0UL ? ALL(ulong, 14) : ALL(ulong, 0);
    x = x >> low << low != x ? (x >> low | 1UL) << low : x;
    return WHERE(float, a < ZERO, -TO(float, x), TO(float, x));
}

#undef ZERO
#undef ONE
