// What lets one text serve scalars and vectors. A file that uses these is included with a WIDTH of 1 or 16 lanes.
// Comparisons give 1 in a scalar and -1 in a vector, so they are used only as the condition of `?:` or through TRUTH.
//
// A value lies in a lane of 32 or 64 bits: a bool or a narrower integer in an int, and a narrower float in a float.

#pragma OPENCL FP_CONTRACT OFF  // NumPy rounds a product before it adds to it.
#ifdef __clang__  // Conditions on what is compiled in are constant on purpose, and Oclgrind ignores -w.
#pragma clang diagnostic ignored "-Wconstant-logical-operand"
#pragma clang diagnostic ignored "-Wtautological-compare"
#endif
#if FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define GLUE_NOW(a, b) a##b
#define GLUE(a, b) GLUE_NOW(a, b)
#define VECTOR_1(type) type
#define VECTOR_16(type) type##16
#define V(type) GLUE(VECTOR_, WIDTH)(type)
#define WIDE(name) EXPAND(name, WIDTH)
#define TYPED(name) WIDE(GLUE(name##_, T))  // The name may be a built-in function's, which PoCL defines as a macro.

#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define CONVERT_16(type, x) __builtin_convertvector(x, type)  // PoCL may not inline its built-in functions.
#define CLAMP(x, low, high) ((x) > (low) ? ((x) < (high) ? (x) : (high)) : (low))
#define HALF_INSTRUCTIONS 0  // On Zen 4 it gets vstore_half to private memory wrong, in all but the first work-item.
#else
#define CONVERT_16(type, x) GLUE(convert_, type)(x)
#define CLAMP(x, low, high) fmin(fmax(x, low), high)
#define HALF_INSTRUCTIONS (GROUP > 1)
#endif
#define CONVERT_1(type, x) ((type)(x))
#define APPLY(macro, type, x) macro(type, x)

#define TO(type, x) APPLY(GLUE(CONVERT_, WIDTH), V(type), x)  // The same value.
#define AS(type, x) GLUE(as_, V(type))(x)                     // The same bits.
#define ALL(type, x) ((V(type))(x))
#define LANE(type, vector, k) ((const type *)&(vector))[k]
#define TRUTH(comparison) (TO(int, comparison) & 1)

#define PI_float 0x1.921fb6p+1f
#define PI_double 0x1.921fb54442d18p+1

#define MASK_int int
#define MASK_uint int
#define MASK_float int
#define MASK_long long
#define MASK_ulong long
#define MASK_double long
#define MASK(type) GLUE(MASK_, type)
#define WHERE(type, truth, a, b) (TO(MASK(type), truth) != ALL(MASK(type), 0) ? (a) : (b))

// PoCL 3.0 on AMD's Zen 4 compiles for AVX2 but links its AVX-512 library, and crashes on a call with a wider vector
// than 32 bytes. So built-in functions get that much at a time.
#define BUILTIN(type, f, a) WIDE(GLUE(CALL_, type))(f, a)
#define BUILTIN2(type, f, a, b) WIDE(GLUE(CALL2_, type))(f, a, b)
#define CALL_float_1(f, a) f(a)
#define CALL_double_1(f, a) f(a)
#define CALL2_float_1(f, a, b) f(a, b)
#define CALL2_double_1(f, a, b) f(a, b)
#define CALL_float_16(f, a) (float16)(f((a).lo), f((a).hi))
#define CALL_double_16(f, a) (double16)(f((a).lo.lo), f((a).lo.hi), f((a).hi.lo), f((a).hi.hi))
#define CALL2_float_16(f, a, b) (float16)(f((a).lo, (b).lo), f((a).hi, (b).hi))
#define CALL2_double_16(f, a, b) \
    (double16)(f((a).lo.lo, (b).lo.lo), f((a).lo.hi, (b).lo.hi), f((a).hi.lo, (b).hi.lo), f((a).hi.hi, (b).hi.hi))

#if defined(__x86_64__) && defined(__has_builtin)
#if __has_builtin(__builtin_elementwise_roundeven)
#define SIMPLE_rint __builtin_elementwise_roundeven
#define SIMPLE_floor __builtin_elementwise_floor
#define SIMPLE_ceil __builtin_elementwise_ceil
#define SIMPLE_trunc __builtin_elementwise_trunc
#define SIMPLE_fabs __builtin_elementwise_abs
#define SIMPLE(type, f, a) SIMPLE_##f(a)
#endif
#endif
#ifndef SIMPLE
#define SIMPLE BUILTIN  // A built-in function that a processor has an instruction for.
#endif

// Where each of a formula's scalars lies in the tables.
typedef union { uint at[SCALARS / 2 * 2 + 2]; long alignment; } ScalarPlaces;

// How the elements that are loaded together lie in a source. A position is not loaded: its offset is its value.
#define DENSE 0
#define SAME 1
#define LISTED 2
#define POSITION 3

INLINE ulong load_bits(global const uchar *from, const int size) {
    return size == 1 ? *from : size == 2 ? *(global const ushort *)from : size == 4 ? *(global const uint *)from : *(global const ulong *)from;
}

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void

// A launch with no units of work makes PoCL generate the kernel's code, and has no buffers to speak of.
#define BEGIN(own)                                           \
    if (GROUP == 1 && first == last) return;                 \
    global const uchar *sources[SOURCES] = SOURCE_POINTERS;  \
    const Scalars scalars = load_scalars(tables, &own.scalars)
