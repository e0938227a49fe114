// A formula, and perhaps a reduction along one line, of which one operand is sampled from volumes.
//
// A unit of work is a compact box of one result, so that its samples share cache lines however it is turned. Each item
// of that box takes a line of samples. Positions are in fixed point, with 32 bits after the point.

typedef struct {  // What one step along an axis of the result adds.
    ulong position[AXES], estimate[AXES];  // An estimate is the bits of a float.
    long offset;                           // Along the volume's other axes, in bytes.
} Step;

typedef struct {  // Of one result, as sampling.py writes it. A Step for each axis follows, and then one to the origin.
    long volume, may_wrap, fill;
    long size[AXES], stride[AXES];
    long corner[1 << AXES];  // The sums of strides. A compiler that knew them would work out each address anew.
} Record;

typedef struct {  // An axis of the copy. Its position is tile * extent + (item >> shift & mask) * pitch.
    Place stride;
    Divisor tiles;
    uint size, extent, shift, mask, pitch;
    uint axis;  // Of the result, on which it is at start + position * step.
    int start, step, unused;
} Leg;

typedef struct {
    ScalarPlaces scalars;
#ifdef ACCUMULATOR
    Finish finish;
#endif
    Place stack_stride;
    Divisor tiles;             // Of one result.
    int stack_start, stack_step;
    uint legs, leg_count;      // Table of Legs. The lines go along the first.
    uint items, owners;        // In a reduction, each of the first `owners` items also finishes a result.
    uint records, rank, first_volume;
} Resample;

typedef struct { ulong position[AXES]; float estimate[AXES]; long offset; } Point;
typedef struct {
    global const uchar *data;
    long stride[AXES], corner[1 << AXES];
    uint size[AXES], interior[AXES];  // A sample that begins under the second has all its corners.
    Sample fill;
    bool may_wrap;
} Volume;

// A position within a millionth of a whole one is that one, as ten steps of 0.3 are meant to be. So it is nudged on
// by that much, and a fraction under twice as much counts as none.
#define SNAP (INTERPOLATES ? 0x1000 : 0)
#define EACH_AXIS(a) UNROLLED for (int a = 0; a < AXES; a++)

INLINE Point stepped(Point point, global const Step *step, long count) {
    EACH_AXIS(a) {
        point.position[a] += count * step->position[a];
        point.estimate[a] += (float)(int)count * as_float((uint)step->estimate[a]);
    }
    point.offset += count * step->offset;
    return point;
}

INLINE Sample load_sample(global const uchar *from) {
    const STORED bits = *(global const STORED *)from;
    return SAMPLE_OF_BITS;
}

#define EACH_CORNER(corner) UNROLLED for (int corner = 0; corner < 1 << AXES; corner++)

#if INTERPOLATES
#if GROUP > 1
#define MIX(x, y, weight) fma(weight, (y) - (x), x)
#else  // PoCL may not inline its built-in functions.
#define MIX(x, y, weight) ((x) + (weight) * ((y) - (x)))
#endif
#define IS_FINITE(x) ((x) - (x) == 0)

// A flat region stays exactly flat. With care, what has no weight spoils nothing by being NaN, and nothing overflows.
// Care changes no result that is finite without it, so stored integers need none.
INLINE Sample mixed(Sample x, Sample y, Sample weight, const bool cares) {
    const Sample plain = MIX(x, y, weight);
    return !cares || IS_FINITE(plain) ? plain : weight == 0 || x == y ? x : x * (1 - weight) + y * weight;
}

INLINE Sample interpolated(Sample *values, const Sample *weights, const bool cares) {
    UNROLLED for (int a = AXES - 1; a >= 0; a--) EACH_CORNER(corner) if (corner < 1 << a)
        values[corner] = mixed(values[corner], values[corner + (1 << a)], weights[a], cares);
    return values[0];
}

INLINE Sample weight_of(ulong position) {
    const Sample weight = (Sample)(uint)position * 0x1p-32f - SNAP * 0x1p-32f;
    return weight < SNAP * 0x1p-32f ? 0 : weight;
}
#endif

// Any sample, wherever it lies and whatever lies around it.
INLINE Sample careful_sample(const Volume *volume, const Point *point) {
    global const uchar *from = volume->data + point->offset;
    uint low[AXES];
    bool is_inside = true;
#if INTERPOLATES
    Sample weights[AXES], values[1 << AXES];
#endif
    EACH_AXIS(a) {
        long position = point->position[a];
        if (volume->may_wrap) position = point->estimate[a] > 0x1.8p30f ? LONG_MAX : point->estimate[a] < -0x1.8p30f ? LONG_MIN : position;
        if (CLAMPS) {
            const long last = (long)(volume->size[a] - 1) << 32;
            position = position < 0 ? 0 : position > last ? last : position;
        }
        low[a] = position >> 32, is_inside &= low[a] < volume->size[a];
        from += (int)low[a] * volume->stride[a];
#if INTERPOLATES
        weights[a] = weight_of(position);
#endif
    }
#if INTERPOLATES
    EACH_CORNER(corner) {
        bool is_read = true;
        EACH_AXIS(a) is_read &= low[a] + (corner >> a & 1) < volume->size[a];
        values[corner] = is_read ? load_sample(from + (corner ? volume->corner[corner] : 0)) : volume->fill;
    }
    return interpolated(values, weights, true);
#else
    return is_inside ? load_sample(from) : volume->fill;
#endif
}

// The point is so many steps along a line, and moves on by one. Its estimate stays that of the line's start.
INLINE Sample next_sample(const Volume *volume, Point *next, const Point *along, int steps) {
    Point point = *next;
    next->offset += along->offset;
    global const uchar *from = volume->data + point.offset;
    bool is_interior = true, is_near = true;
    EACH_AXIS(a) {
        const uint low = point.position[a] >> 32;
        is_interior &= low < volume->interior[a], is_near &= low + INTERPOLATES < volume->size[a] + INTERPOLATES;
        from += low * volume->stride[a], next->position[a] += along->position[a];
    }
    if (is_interior) {
#if INTERPOLATES
        Sample weights[AXES], values[1 << AXES];
        EACH_CORNER(corner) values[corner] = load_sample(from + (corner ? volume->corner[corner] : 0));
        EACH_AXIS(a) weights[a] = weight_of(point.position[a]);
        const Sample value = interpolated(values, weights, false);
        if (STORES_INTEGERS || IS_FINITE(value)) return value;
#else
        return load_sample(from);
#endif
    } else if (!CLAMPS && !is_near && !volume->may_wrap) {
        return volume->fill;
    }
    EACH_AXIS(a) point.estimate[a] += steps * along->estimate[a];
    return careful_sample(volume, &point);
}

// A line is plain if it lies inside, and has whole positions on all axes but one, as in a shear, a flip or a shift.
// Its samples then need no checks, and two elements at most.
typedef struct {
    enum { OUTSIDE, PLAIN, GENERAL } kind;
    global const uchar *from;
    long step, carry;  // The second is the stride of the axis with the fraction, and is added when that overflows.
    uint fraction, fraction_step;
} Line;

INLINE Line line_of(const Volume *volume, const Point *start, const Point *along, int count) {
    Line line = {GENERAL, volume->data + start->offset, along->offset, 0, 0, 0};
    bool is_outside = false, is_inside = true;
    int fractional_axes = 0;
    EACH_AXIS(a) {
        const ulong position = start->position[a], step = along->position[a];
        const int first = position >> 32, last = (position + (count - 1) * step) >> 32, size = volume->size[a];
        const int least = first < last ? first : last, most = first < last ? last : first;
        const bool is_fractional = (uint)step || (INTERPOLATES && (uint)position >= 2 * SNAP);
        is_outside |= most < -INTERPOLATES || least >= size;
        is_inside &= least >= 0 && most < size - (INTERPOLATES && is_fractional);
        line.from += first * volume->stride[a], line.step += (int)(step >> 32) * volume->stride[a];
        // These are sums, since NVIDIA's compiler turns a choice among the axes into an array in slow memory.
        fractional_axes += is_fractional, line.carry += is_fractional * volume->stride[a];
        line.fraction += is_fractional * (uint)position, line.fraction_step += (uint)step;
    }
    if (!volume->may_wrap) line.kind = is_outside && !CLAMPS ? OUTSIDE : is_inside && fractional_axes < 2 ? PLAIN : GENERAL;
    return line;
}

INLINE Sample next_plain_sample(Line *line) {
    Sample value = load_sample(line->from);
#if INTERPOLATES
    value = mixed(value, load_sample(line->from + line->carry), weight_of(line->fraction), !STORES_INTEGERS);
#endif
    line->fraction += line->fraction_step;
    line->from += line->fraction < line->fraction_step ? line->step + line->carry : line->step;
    return value;
}

#if INTERPOLATES && !STORES_INTEGERS  // A zero's sign would depend on the kind of its line, and so on the tile.
#define SETTLED(sample) ((sample) + 0)
#else
#define SETTLED(sample) (sample)
#endif

#define BITS(n, type) (type)(n == SAMPLED ? taken : load_bits(sources[n] + place.src[n], SIZE_OF(n)))
#ifdef ACCUMULATOR
#define USE(values) accumulate(&sums, values, 1)
#else
#define USE(values) *(global RESULT *)(dst + place.dst) = values.first
#endif

// Each kind of line has a loop of its own, so that the simple ones have no branch between their loads.
#define FOR_LINE(sample)                                               \
    for (int n = 0; n < count; n++, place = moved(place, stride, 1)) { \
        const SAMPLE_BITS taken = AS_BITS(SETTLED(sample));            \
        USE(FORMULA(BITS));                                            \
    }

KERNEL resample(ARGUMENTS(Resample own)) {
    BEGIN(own);
#if defined(ACCUMULATOR) && GROUP > 1
    local Total totals[GROUP];
#endif
    global const Leg *legs = TABLE(Leg, own.legs);
    FOR_EACH_TILE(unit) {
        const uint number = quotient(unit, own.tiles), record_bytes = sizeof(Record) + (own.rank + 1) * sizeof(Step);
        global const Record *record = TABLE(Record, own.records + (long)record_bytes * (own.stack_start + (int)number * own.stack_step));
        global const Step *steps = (global const Step *)(record + 1);
        const ulong chosen = record->volume - own.first_volume;
        if (chosen >= VOLUMES) continue;
        Volume volume;
#define CHOOSE(n) if (chosen == n) volume.data = volume##n + volume_start##n;
        FOR_VOLUMES(CHOOSE)
        EACH_AXIS(a) volume.size[a] = record->size[a], volume.stride[a] = record->stride[a];
        EACH_CORNER(corner) volume.corner[corner] = record->corner[corner];
        volume.fill = AS_SAMPLE((SAMPLE_BITS)record->fill), volume.may_wrap = record->may_wrap;
        EACH_AXIS(a) volume.interior[a] = volume.may_wrap || !volume.size[a] ? 0 : volume.size[a] - INTERPOLATES;

#if GROUP > 1
        const uint item = get_local_id(0);
#else
        for (uint item = 0; item < own.items; item++)
#endif
        {
            Place place = moved((Place){SOURCE_STARTS, dst_start}, own.stack_stride, number);
            Point point = stepped((Point){0}, steps + own.rank, 1);
            EACH_AXIS(a) point.position[a] += SNAP;
            uint rest = unit - number * own.tiles.value;
            int count = item < own.items ? legs[0].pitch : 0;
#pragma unroll 1
            for (int n = own.leg_count - 1; n >= 0; n--) {
                const Leg leg = legs[n];
                const uint outer = quotient(rest, leg.tiles);
                const int position = (rest - outer * leg.tiles.value) * leg.extent + (item >> leg.shift & leg.mask) * leg.pitch;
                const int left = leg.size - position;
                count = left <= 0 ? 0 : !n && left < count ? left : count;
                rest = outer, place = moved(place, leg.stride, position);
                point = stepped(point, steps + leg.axis, leg.start + (long)position * leg.step);
            }
            const Place stride = legs[0].stride;
            const Point along = stepped((Point){0}, steps + legs[0].axis, legs[0].step);
            Line line = line_of(&volume, &point, &along, count);
#ifdef ACCUMULATOR
            Sums sums = begin();
#endif
            if (line.kind == OUTSIDE) FOR_LINE(volume.fill)
            else if (line.kind == PLAIN) FOR_LINE(next_plain_sample(&line))
            else FOR_LINE(next_sample(&volume, &point, &along, n))
#ifdef ACCUMULATOR
            Total total = TOTAL_OF(settle(&sums, 0));
#if GROUP > 1
            totals[item] = total;
            barrier(CLK_LOCAL_MEM_FENCE);
            for (uint n = item + own.owners; n < own.items; n += own.owners) total = merge(total, totals[n]);
#endif
            if (count > 0 && item < own.owners) finish(dst + place.dst, total, &own.finish);
#endif
        }
    }
}
