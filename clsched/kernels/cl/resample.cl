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
typedef struct { global const uchar *data; long stride[AXES]; uint size[AXES]; Sample fill; bool may_wrap; } Volume;

#define SNAP 0x1000  // A position within a millionth of a whole one is that one, as ten steps of 0.3 are meant to be.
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

INLINE global const uchar *at_corner(const Volume *volume, global const uchar *from, int corner) {
    EACH_AXIS(a) from += (corner >> a & 1) * volume->stride[a];
    return from;
}

// Moves x towards `other`. A flat region stays exactly flat, and what has no weight spoils nothing by being NaN.
#define Sample2 GLUE(Sample, 2)
#define Sample4 GLUE(Sample, 4)
#define MIX(type, x, other, fraction)                                                          \
    {                                                                                          \
        const type y = fraction ? other : x, weight = (Sample)(int)(fraction >> 1) * 0x1p-31f; \
        x = x == y ? x : x * ((type)1 - weight) + y * weight;                                  \
    }

INLINE Sample sample(const Volume *volume, const Point *point) {
    global const uchar *from = volume->data + point->offset;
    uint low[AXES], fraction[AXES];
    bool is_inside = true, is_interior = true, is_near = true;
    EACH_AXIS(a) {
        long position = point->position[a];
        if (volume->may_wrap) position = point->estimate[a] > 0x1.8p30f ? LONG_MAX : point->estimate[a] < -0x1.8p30f ? LONG_MIN : position;
        if (CLAMPS) {
            const long last = (long)(volume->size[a] - 1) << 32;
            position = position < 0 ? 0 : position > last ? last : position;
        }
        const ulong nudged = (ulong)position + SNAP * INTERPOLATES;
        low[a] = nudged >> 32, fraction[a] = (uint)nudged < 2 * SNAP ? 0 : position;
        is_inside &= low[a] < volume->size[a], is_near &= low[a] + 1 <= volume->size[a];
        is_interior &= (ulong)low[a] + 1 < volume->size[a];
        from += (int)low[a] * volume->stride[a];
    }
#if !INTERPOLATES
    return CLAMPS || is_inside ? load_sample(from) : volume->fill;
#else
    // A CPU is much quicker without a branch for each corner. On a GPU, skipping loads counts for more.
    Sample values[8];
    if (GROUP == 1 && is_interior) {
        EACH_CORNER(corner) values[corner] = load_sample(at_corner(volume, from, corner));
    } else if (GROUP == 1 && !is_near) {
        return volume->fill;
    } else {
        EACH_CORNER(corner) {
            bool is_read = true;
            EACH_AXIS(a) {
                const int upper = corner >> a & 1;
                is_read &= (!upper || fraction[a]) & (CLAMPS || low[a] + upper < volume->size[a]);
            }
            values[corner] = is_read ? load_sample(at_corner(volume, from, corner)) : volume->fill;
        }
    }
#if AXES == 3
    Sample4 plane = (Sample4)(values[0], values[1], values[2], values[3]);
    MIX(Sample4, plane, (Sample4)(values[4], values[5], values[6], values[7]), fraction[2]);
    Sample2 row = plane.lo;
    MIX(Sample2, row, plane.hi, fraction[1]);
#else
    Sample2 row = (Sample2)(values[0], values[1]);
#if AXES == 2
    MIX(Sample2, row, (Sample2)(values[2], values[3]), fraction[1]);
#endif
#endif
    Sample value = row.x;
    MIX(Sample, value, row.y, fraction[0]);
    return value;
#endif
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
        volume.fill = AS_SAMPLE((SAMPLE_BITS)record->fill), volume.may_wrap = record->may_wrap;

#if GROUP > 1
        const uint item = get_local_id(0);
#else
        for (uint item = 0; item < own.items; item++)
#endif
        {
            Place place = moved((Place){SOURCE_STARTS, dst_start}, own.stack_stride, number);
            Point point = stepped((Point){0}, steps + own.rank, 1);
            uint rest = unit - number * own.tiles.value;
            int count = item < own.items ? legs[0].pitch : 0;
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
#ifdef ACCUMULATOR
            Sums sums = begin();
#endif
            for (int n = 0; n < count; n++) {
                const SAMPLE_BITS taken = AS_BITS(sample(&volume, &point));
#define BITS(n, type) (type)(n == SAMPLED ? taken : load_bits(sources[n] + place.src[n], SIZE_OF(n)))
#ifdef ACCUMULATOR
                accumulate(&sums, FORMULA(BITS), 1);
#else
                *(global RESULT *)(dst + place.dst) = FORMULA(BITS).first;
#endif
                place = moved(place, stride, 1), point.offset += along.offset;
                EACH_AXIS(a) point.position[a] += along.position[a];
                if (volume.may_wrap) EACH_AXIS(a) point.estimate[a] += along.estimate[a];
            }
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
