// The bin of a histogram that a value of type T falls in. Outside the range it is -1, or the number of bins.
// `last` is the greatest value inside the range. It lies on an edge but belongs to the bin below, unlike any other.
//
// A float estimate gives the number of edges that the value has reached, and bins.py has worked out how near an edge
// that may be wrong: it is sure within `margin` of a whole number. Elsewhere the value is compared with a table of the
// least that reaches each edge.

INLINE uint TYPED(bin)(T x, float low, float scale, float offset, float margin, uint edges, uint edge_count, T last,
                       global const uchar *tables) {
#if GROUP > 1  // The margin allows for either rounding.
    const float unbounded = fma((float)x - low, scale, offset);
#else
    const float unbounded = ((float)x - low) * scale + offset;
#endif
    const float estimate = CLAMP(unbounded, 0.0f, (float)edge_count), shifted = estimate + 0x1p23f;
    const float error = estimate - (shifted - 0x1p23f);
    uint reached = as_uint(shifted) - as_uint(0x1p23f);
    if (!(SIMPLE(float, fabs, error) > margin)) return x > last ? -1 : reached - 1;
    reached = margin < 0 ? 0 : reached - (error < 0);
#pragma unroll 1
    for (uint high = margin < 0 ? edge_count : reached + 1; reached < high;) {
        const uint middle = (reached + high) / 2;
        if (middle < edge_count && x >= TABLE(T, edges)[middle]) reached = middle + 1;
        else high = middle;
    }
    return x > last ? -1 : reached - 1;
}
