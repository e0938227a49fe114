// A formula along rows of the destination. A work-item owns an aligned word of ITEMS results, and the same word after
// each of a few steps. Those go along an axis on which some source stays in place, if there is one, so that its
// elements are loaded once. Otherwise they go to other rows, or further along the same row.

typedef struct {  // The grid is over the rows at the first step.
    ScalarPlaces scalars;
    Place step;
    long inner_stride[SOURCES], outer_stride[SOURCES];  // A row has up to two axes.
    Divisor words, inner;  // The words of a row that work-items begin with, and the size of its inner axis.
    uint length, count;    // The elements of a row, and the work-items in all.
    uint steps, step_along;
    uint aligned;          // Whether rows begin with a word, and every source's elements for one are an aligned word too.
} Map;

INLINE void map_word(global const uchar **sources, global uchar *dst, global const uchar *tables,
                     const Map *row, const Scalars scalars, Place place, int along, const bool aligned) {
    long offsets[SOURCES][ITEMS];
    EACH_ITEM(k) {
        // A word may begin before its row, and the division takes no negative number.
        const uint index = along + k + ITEMS * row->inner.value, outer = quotient(index, row->inner);
        const uint inner = index - outer * row->inner.value;
        EACH_SOURCE(n) offsets[n][k] = inner * row->inner_stride[n] + ((int)outer - ITEMS) * row->outer_stride[n];
    }
    EACH_SOURCE(n) if (ACCESS_OF(n) == DENSE) place.src[n] += along * (long)SIZE_OF(n);
    place.dst += along * (long)sizeof(RESULT);

    Fetched fetched[STEPS][SOURCES];
    int begins[STEPS], ends[STEPS];
    UNROLLED for (int s = 0; s < STEPS; s++) {
        const int start = along + s * row->step_along;
        const int left = s < row->steps ? row->length - start : 0;
        begins[s] = aligned ? 0 : max(-start, 0), ends[s] = !aligned ? clamp(left, 0, ITEMS) : left > 0 ? ITEMS : 0;
#define FETCH(n) \
    if (!IS_FIXED(n)) fetch(&fetched[s][n], n, sources[n], place.src[n] + s * row->step.src[n], offsets[n], begins[s], ends[s], aligned);
        FOR_SOURCES(FETCH)
#undef FETCH
    }
    // Steps along the row may need all the elements of what stays in place.
    const int begin = row->step_along ? 0 : begins[0], end = row->step_along ? ITEMS : ends[0];
#define FETCH(n) if (IS_FIXED(n)) fetch(&fetched[0][n], n, sources[n], place.src[n], offsets[n], begin, end, aligned);
    FOR_SOURCES(FETCH)
#undef FETCH
    UNROLLED for (int s = 0; s < STEPS; s++) {
        if (begins[s] >= ends[s]) continue;
        Values x[ITEMS];
#define BITS(n, type) (type)item_of(&fetched[IS_FIXED(n) ? 0 : s][n], n, k, aligned)
        EVALUATE(x, ITEMS, BITS)
#undef BITS
        global uchar *to = dst + place.dst + s * row->step.dst;
        if (ends[s] - begins[s] == ITEMS) {
            store_results(to, x, ITEMS);
        } else {
            EACH_ITEM(k) if (k >= begins[s] && k < ends[s]) ((global RESULT *)to)[k] = x[k].first;
        }
    }
}

KERNEL map(ARGUMENTS(Map row)) {
    BEGIN(row);
    const uint index = (first + get_group_id(0)) * GROUP + get_local_id(0), number = quotient(index, row.words);
    if (index >= row.count) return;
    const Place place = LOCATE(number);
    const int along = ITEMS * (index - number * row.words.value) - (uint)place.dst / sizeof(RESULT) % ITEMS;
    // A row may still end in part of a word. A step wholly past the end wraps around here, and so counts as aligned.
    bool is_aligned = IS_LIGHT && row.aligned;
    UNROLLED for (int s = 0; s < STEPS; s++) is_aligned &= row.length - (along + s * row.step_along) - 1 >= ITEMS - 1;
    if (is_aligned) map_word(sources, dst, tables, &row, scalars, place, along, true);
    else map_word(sources, dst, tables, &row, scalars, place, along, false);
}
