// Loading ITEMS elements of each source into registers. A kernel fetches all that it can before it looks at any, so
// that the loads are in flight together. Every `n` and `aligned` is a literal, as FOR_SOURCES gives them:
// with a loop's counter in their place, a compiler may leave the words in memory.
//
// Only the elements from `begin` up to `end` need exist. A word that holds none of them may lie outside the buffer.
// It is given all ones, which as a float is a NaN, and takes no slow path.

#define EACH_ITEM(k) UNROLLED for (int k = 0; k < ITEMS; k++)

typedef struct { uint words[FETCHED_WORDS], shift; } Fetched;

// Elements that lie together. If they are not aligned as a whole, they come in the 4-byte words that they touch.
INLINE void fetch_run(Fetched *to, const int n, global const uchar *src, long at, int begin, int end, const bool aligned) {
    const int size = SIZE_OF(n), bytes = ITEMS * size;
    const int shift = to->shift = aligned || size >= 4 ? 0 : at & 3;
    const int low = shift + begin * size, high = begin < end ? shift + end * size : 0;
    if (!aligned) {  // With a bound that depends on `n`, a compiler may not unroll the loop.
        UNROLLED for (int w = 0; w < FETCHED_WORDS; w++) if (w < (bytes + 3) / 4 + (size < 4)) {
            to->words[w] = 4 * w + 4 > low && 4 * w < high ? ((global const uint *)(src + at - shift))[w] : ~0u;
        }
    } else if (bytes < 16) {
        const ulong bits = begin < end ? load_bits(src + at, bytes) : ~0UL;
        to->words[0] = bits, to->words[1] = bits >> 32;
    } else {
        UNROLLED for (int w = 0; w < bytes / 4; w += 4) {
            const uint4 word = 4 * w + 16 > low && 4 * w < high ? load_ahead(src + at + 4 * w) : ~0u;
            to->words[w] = word.x, to->words[w + 1] = word.y, to->words[w + 2] = word.z, to->words[w + 3] = word.w;
        }
    }
}

// `offsets` has each element's from `at`, for a source whose elements lie apart.
INLINE void fetch(Fetched *to, const int n, global const uchar *src, long at, const long *offsets, int begin, int end,
                  const bool aligned) {
    if (ACCESS_OF(n) == DENSE) {
        fetch_run(to, n, src, at, begin, end, aligned);
    } else if (ACCESS_OF(n) == POSITION) {
        EACH_ITEM(k) to->words[k] = (uint)at + (uint)offsets[k];
    } else {
        UNROLLED for (int k = 0; k < (ACCESS_OF(n) == SAME ? 1 : ITEMS); k++) {
            const bool exists = ACCESS_OF(n) == SAME ? begin < end : k >= begin && k < end;
            const ulong bits = exists ? load_bits(src + at + (ACCESS_OF(n) == SAME ? 0 : offsets[k]), SIZE_OF(n)) : ~0UL;
            if (SIZE_OF(n) == 8) to->words[2 * k] = bits, to->words[2 * k + 1] = bits >> 32;
            else to->words[k] = bits;
        }
    }
}

// Only the element's own bytes of the result count.
INLINE ulong item_of(const Fetched *from, const int n, int k, const bool aligned) {
    const int size = SIZE_OF(n), w = k * size / 4;
    if (ACCESS_OF(n) == SAME) k = 0;
    if (size == 8) return (ulong)from->words[2 * k + 1] << 32 | from->words[2 * k];
    if (size == 4 || ACCESS_OF(n) != DENSE) return from->words[k];
    const uint word = aligned ? from->words[w] : ((ulong)from->words[w + 1] << 32 | from->words[w]) >> 8 * from->shift;
    return word >> k * size % 4 * 8;
}

#if AMPERE
static __attribute__((noinline)) Values unhurried(OPERANDS) { return formula(OPERAND_NAMES, false); }

// Gives the Values x[k] of so many elements, with one branch for all their doubts. reals.cl says what those are.
#define EVALUATE(x, count, BITS)                                                                              \
    bool doubts = false;                                                                                      \
    UNROLLED for (int k = 0; k < count; k++) x[k] = formula(OPERANDS_OF(BITS), true), doubts |= x[k].doubts;  \
    if (doubts) UNROLLED for (int k = 0; k < count; k++) x[k] = unhurried(OPERANDS_OF(BITS));
#else
#define EVALUATE(x, count, BITS) UNROLLED for (int k = 0; k < count; k++) x[k] = FORMULA(BITS);
#endif
