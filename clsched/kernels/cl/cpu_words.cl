// What the CPU's kernels share. A work-group is one work-item, which takes a run of neighbouring tiles.

// On some processors PoCL 3.0 does not inline the built-in functions, and each min() would be a call.
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
typedef uint16 __attribute__((aligned(1))) LooseLine;
typedef uchar16 __attribute__((aligned(1))) LooseWord;
#define LOAD_LINE(space, from) (*(space const LooseLine *)(from))
#define LOAD_WORD(from) (*(global const LooseWord *)(from))
#define STORE_WORD(space, to, word) (*(space LooseWord *)(to) = (word))
#define MOVE(to, from, bytes) __builtin_memcpy(to, from, bytes)
#define STREAM_LINE(to, line) __builtin_nontemporal_store((uint16)(line), (global uint16 *)(to))  // the cast aligns it
#define PREFETCH(from) __builtin_prefetch((const void *)(size_t)(from), 0, 2)
#else
#define LOAD_LINE(space, from) (uint16)(as_uint4(vload16(0, from)), as_uint4(vload16(1, from)), \
                                        as_uint4(vload16(2, from)), as_uint4(vload16(3, from)))
#define LOAD_WORD(from) vload16(0, from)
#define STORE_WORD(space, to, word) vstore16(word, 0, to)
#define MOVE(to, from, bytes) for (int b = 0; b < bytes; b++) (to)[b] = (from)[b]
#define STREAM_LINE(to, line) (*(global uint16 *)(to) = (line))
#define PREFETCH(from)
#endif

#if defined(__clang__) && defined(__x86_64__)
#define FINISH_STREAMING() __builtin_ia32_sfence()
#else
#define FINISH_STREAMING() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif

#define FOR_EACH_TILE(index)                                                                     \
    for (uint index = first + (ulong)(last - first) * get_group_id(0) / get_num_groups(0),       \
              end = first + (ulong)(last - first) * (get_group_id(0) + 1) / get_num_groups(0);   \
         index < end; index++)
