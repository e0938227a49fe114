// What lets one text serve scalars and vectors. A file that uses these is included with a WIDTH of 1 to 16 lanes.
// Comparisons give 1 in a scalar and -1 in a vector, so they are used only as the condition of `?:`.

#pragma OPENCL FP_CONTRACT OFF  // NumPy rounds a product before it adds to it.
#ifdef __clang__  // Conditions on the compiled-in sizes are constant on purpose, and Oclgrind ignores -w.
#pragma clang diagnostic ignored "-Wconstant-logical-operand"
#endif
#if FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define GLUE_NOW(a, b) a##b
#define GLUE(a, b) GLUE_NOW(a, b)
#define VECTOR_1(type) type
#define VECTOR_2(type) type##2
#define VECTOR_4(type) type##4
#define VECTOR_8(type) type##8
#define VECTOR_16(type) type##16
#define V(type) GLUE(VECTOR_, WIDTH)(type)
#define WIDE(name) EXPAND(name, WIDTH)
#define INLINE static inline __attribute__((always_inline))

#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define CONVERT_VECTOR(type, x) __builtin_convertvector(x, type)  // PoCL may not inline its built-in functions.
#define CLAMP(x, low, high) ((x) > (low) ? ((x) < (high) ? (x) : (high)) : (low))
#else
#define CONVERT_VECTOR(type, x) GLUE(convert_, type)(x)
#define CLAMP(x, low, high) fmin(fmax(x, low), high)
#endif
// PoCL 3.0 on AMD's Zen 4 compiles for AVX2 but links its AVX-512 library, and crashes on a call with a wide vector.
#if defined(__x86_64__) && defined(__has_builtin)
#if __has_builtin(__builtin_elementwise_roundeven)
#define RINT __builtin_elementwise_roundeven
#define TRUNC __builtin_elementwise_trunc
#endif
#endif
#ifndef RINT
#define RINT rint
#define TRUNC trunc
#endif
// On Zen 4 it also gets vstore_half to private memory wrong, in all but the first work-item of a group.
#if GROUP > 1 && !defined(__x86_64__) && !defined(__aarch64__)
#define HALF_INSTRUCTIONS 1
#else
#define HALF_INSTRUCTIONS 0
#endif
#define CONVERT_1(type, x) ((type)(x))
#define CONVERT_2 CONVERT_VECTOR
#define CONVERT_4 CONVERT_VECTOR
#define CONVERT_8 CONVERT_VECTOR
#define CONVERT_16 CONVERT_VECTOR
#define CALL(macro, type, x) macro(type, x)

#define TO(type, x) CALL(GLUE(CONVERT_, WIDTH), V(type), x)  // The same value.
#define AS(type, x) GLUE(as_, V(type))(x)                    // The same bits.
#define ALL(type, x) ((V(type))(x))
#define LANES(type) union { V(type) all; type at[WIDTH]; }
#define EACH_LANE(k) _Pragma("unroll") for (int k = 0; k < WIDTH; k++)

// A dtype, apart from its size, which is compiled in. formats.py fills it in.
enum { BOOLEAN, UNSIGNED, SIGNED, SMALL_FLOAT, HALF_FLOAT, BRAIN_FLOAT, POWER_OF_TWO, PLAIN_FLOAT };

typedef struct {
    uint kind;
    uint sign;        // The sign bit, in one or two bytes, or 0.
    uint sign_shift;  // From there to a float's.
    uint shift;       // How many more bits a float's mantissa has.
    uint rebias;      // What a float's exponent is more, in place. For an integer: the float 2^23 + sign.
    uint largest;     // The bits of the largest finite magnitude. The next ones are what an overflow gives.
    uint infinity;    // The bits of infinity, or 0 if it has none.
    uint nan;         // The bits of a NaN. If they are the sign bit alone, zero has no sign.
} Format;
