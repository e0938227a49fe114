// Floats to and from one dtype of one or two bytes, whose bits lie at the bottom of a uint. Every float has the bits
// that ml_dtypes and NumPy give it.
//
// | SIGN     | The sign bit                                                                  |
// | SHIFT    | How many more bits a float's mantissa has                                     |
// | REBIAS   | What a float's exponent is more, in place                                     |
// | LARGEST  | The bits of the largest finite magnitude. The next are what an overflow gives |
// | INFINITE | The bits of infinity, or 0 if it has none                                     |
// | INVALID  | The bits of a NaN. If they are the sign bit alone, zero has no sign           |

INLINE V(float) WIDE(SIZED(decode))(V(uint) bits) {
#if SHIFT == 16  // It is the upper half of a float.
    return AS(float, bits << 16);
#elif SHIFT == 23  // It is a power of two.
    return AS(float, bits == 0u ? ALL(uint, 0x400000) : bits == 255u ? ALL(uint, 0x7FC00000) : bits << 23);
#elif SHIFT == 13 && HALF_INSTRUCTIONS
    const ushort half_bits = bits;
    return vload_half(0, (const half *)&half_bits);
#elif SHIFT == 13 && WIDTH == 16 && defined(__F16C__)
    const short16 halves = TO(short, bits);
    return (float16)(__builtin_ia32_vcvtph2ps256(halves.lo), __builtin_ia32_vcvtph2ps256(halves.hi));
#else
    const V(uint) magnitude = bits & (SIGN - 1), moved = (magnitude << SHIFT) + REBIAS;
    // A subnormal is read as if it had the least exponent's leading 1, which is then taken off again.
    const V(float) subnormal = AS(float, moved + 0x800000u) - as_float(REBIAS + 0x800000u);
    V(uint) x = magnitude < (0x800000u >> SHIFT) ? AS(uint, subnormal) : moved;
    x = magnitude > LARGEST ? (magnitude == INFINITE ? ALL(uint, 0x7F800000) : ALL(uint, 0x7FC00000)) : x;
    x |= (bits & SIGN) * (0x80000000u / SIGN);
    return AS(float, INVALID == SIGN ? (bits == SIGN ? ALL(uint, 0x7FC00000) : x) : x);
#endif
}

// Rounds to the nearest, and ties to even. Only the dtype's bytes of the result count.
INLINE V(uint) WIDE(SIZED(encode))(V(float) x) {
    const V(uint) bits = AS(uint, x), magnitude = bits & 0x7FFFFFFFu;
#if SHIFT == 16
    return (magnitude > 0x7F800000u ? bits | 0x400000u : bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
#elif SHIFT == 23  // Ties go up, and all but positive, finite numbers are NaN.
    return bits - 1u >= 0x7F7FFFFFu ? ALL(uint, 255) : bits < 0x600000u ? ALL(uint, 0) : (bits + 0x400000u) >> 23;
#elif SHIFT == 13 && HALF_INSTRUCTIONS
    ushort half_bits;
    vstore_half_rte(x, 0, (half *)&half_bits);
    return half_bits;
#elif SHIFT == 13 && WIDTH == 16 && defined(__F16C__)
    const short8 low = __builtin_ia32_vcvtps2ph256(x.lo, 0), high = __builtin_ia32_vcvtps2ph256(x.hi, 0);
    return TO(uint, AS(ushort, (short16)(low, high)));
#else
    // Adding a power of two whose last place is the result's lets the adder round, subnormals included. That power has
    // no low bits of its own, so the sum's are the result's mantissa. `beyond` gets the code after the largest.
    const uint least = REBIAS + 0x800000u, beyond = ((LARGEST + 1) << SHIFT) + REBIAS;
    const V(uint) bounded = magnitude < beyond ? magnitude : ALL(uint, beyond);
    const V(uint) own = bounded & 0x7F800000u, exponent = own > least ? own : ALL(uint, least);
    const V(float) sum = AS(float, bounded) + AS(float, exponent) * as_float((127u + SHIFT) << 23);
    V(uint) code = AS(uint, sum) + (exponent >> SHIFT) - (least >> SHIFT);
    code = x == x ? code : ALL(uint, INVALID);
    V(uint) sign = bits / (0x80000000u / SIGN) & SIGN;
    if (INVALID == SIGN) sign = (code & (SIGN - 1)) != 0u ? sign : ALL(uint, 0);
    return code | sign;
#endif
}
