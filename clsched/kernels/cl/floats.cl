// Floats to and from the dtypes of one and two bytes, whose bits lie at the bottom of a uint. Every float has the
// bits that ml_dtypes and NumPy give it. `size` is a constant, and leaves out the kinds that cannot occur.

INLINE V(float) WIDE(decode)(V(uint) bits, const Format *f, const int size) {
    if (f->kind <= SIGNED) {
        if (size == 1 && f->kind == BOOLEAN) return bits != 0u ? ALL(float, 1) : ALL(float, 0);
        return AS(float, bits ^ (f->sign | 0x4B000000u)) - as_float(f->rebias);
    }
    if (size == 2 && f->kind == BRAIN_FLOAT) return AS(float, bits << 16);
    if (size == 1 && f->kind == POWER_OF_TWO) {
        return AS(float, bits == 0u ? ALL(uint, 0x400000) : bits == 255u ? ALL(uint, 0x7FC00000) : bits << 23);
    }
#if HALF_INSTRUCTIONS
    if (size == 2) {  // A GPU has an instruction for it.
        LANES(uint) given = {bits};
        LANES(float) x;
        EACH_LANE(k) {
            const ushort one = given.at[k];
            x.at[k] = vload_half(0, (const half *)&one);
        }
        return x.all;
    }
#endif
    const V(uint) magnitude = bits & (f->sign - 1), moved = (magnitude << f->shift) + f->rebias;
    // A subnormal is read as if it had the least exponent's leading 1, which is then taken off again.
    const V(float) subnormal = AS(float, moved + 0x800000u) - as_float(f->rebias + 0x800000u);
    V(uint) x = magnitude < (0x800000u >> f->shift) ? AS(uint, subnormal) : moved;
    x = magnitude > f->largest ? (magnitude == f->infinity ? ALL(uint, 0x7F800000) : ALL(uint, 0x7FC00000)) : x;
    return AS(float, bits == f->nan ? ALL(uint, 0x7FC00000) : x | (bits & f->sign) << f->sign_shift);
}

// Rounds to the nearest, and ties to even. Only the low `size` bytes of the result count.
INLINE V(uint) WIDE(encode)(V(float) x, const Format *f, const int size) {
    const V(uint) bits = AS(uint, x), magnitude = bits & 0x7FFFFFFFu;
    if (size == 2 && f->kind == BRAIN_FLOAT) {
        return (magnitude > 0x7F800000u ? bits | 0x400000u : bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
    }
    if (size == 1 && f->kind == POWER_OF_TWO) {  // Ties go up, and all but positive, finite numbers are NaN.
        return bits - 1u >= 0x7F7FFFFFu ? ALL(uint, 255) : bits < 0x600000u ? ALL(uint, 0) : (bits + 0x400000u) >> 23;
    }
#if HALF_INSTRUCTIONS
    if (size == 2) {
        LANES(float) given = {x};
        LANES(uint) code;
        EACH_LANE(k) {
            ushort one;
            vstore_half_rte(given.at[k], 0, (half *)&one);
            code.at[k] = one;
        }
        return code.all;
    }
#endif
    // Adding a power of two whose last place is the result's lets the adder round, subnormals included. That power has
    // no low bits of its own, so the sum's are the result's mantissa. `beyond` gets the code after the largest.
    const uint least = f->rebias + 0x800000u, beyond = ((f->largest + 1) << f->shift) + f->rebias;
    const V(uint) bounded = magnitude < beyond ? magnitude : ALL(uint, beyond);
    const V(uint) own = bounded & 0x7F800000u, exponent = own > least ? own : ALL(uint, least);
    const V(float) sum = AS(float, bounded) + AS(float, exponent) * as_float((127 + f->shift) << 23);
    V(uint) code = AS(uint, sum) + (exponent >> f->shift) - (least >> f->shift);
    code = x == x ? code : ALL(uint, f->nan);
    V(uint) sign = bits >> f->sign_shift & f->sign;
    if (f->nan == f->sign) sign = (code & (f->sign - 1)) != 0u ? sign : ALL(uint, 0);
    return code | sign;
}
