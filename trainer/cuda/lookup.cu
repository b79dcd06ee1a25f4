// The kernels of `ops/lookup.py`. A thread has one float of one pooled vector.

enum { FIELD_SLOT, FIELD_TABLE, FIELD_MEAN, FIELD_LIMIT, FIELD_POSITION, FIELD };

struct Bag {
    int first, count;
    // The float's place in its table's first row, and the distance between rows.
    Long start, width;
    float factor;
};

INLINE Bag bag_of(Long i, Matrix out, Longs starts, Ints offsets, Ints fields, Long slots) {
    Long width = out.columns / (fields.size / FIELD), column = i % out.columns;
    Long field = column / width * FIELD, at = i / out.columns * slots + fields[field + FIELD_SLOT];
    int first = offsets[at], count = offsets[at + 1] - first;
    int limit = fields[field + FIELD_LIMIT], position = fields[field + FIELD_POSITION];
    if (limit) {
        int kept = lesser(count, limit < 0 ? -limit : limit);
        first += limit < 0 ? count - kept : 0;
        count = kept;
        if (position >= 0) {
            first += position;
            count = position < count;
        }
    }
    float factor = fields[field + FIELD_MEAN] && count ? 1.0f / count : 1.0f;
    return {first, count, starts[fields[field + FIELD_TABLE]] + column % width, width, factor};
}

KERNEL(pool, Matrix out, Floats rows, Longs starts, Ints offsets, Ints places, Ints fields,
       Long slots) {
    EACH(i, out.size) {
        Bag bag = bag_of(i, out, starts, offsets, fields, slots);
        float sum = 0;
        for (int key = bag.first; key < bag.first + bag.count; key++)
            sum += rows[bag.start + places[key] * bag.width] * bag.factor;
        out[i] = sum;
    }
}

// Many threads add to one row's gradient, in no fixed order. So that reruns agree, they add whole
// numbers of a unit: the smallest power of two with which no sum can overflow.

KERNEL(find_peak, Ints peak, Floats x) {
    int own = 0;
    EACH(i, x.size) own = greater(own, magnitude_bits(x[i]));
    if (own > peak[0]) atomicMax(&peak[0], own);
}

INLINE int unit_exponent(Ints peak, Long keys, Ints fields) {
    int bits = (peak[0] >> 23) - 126 - 62;
    for (Long terms = keys * (fields.size / FIELD); terms; terms >>= 1) bits++;
    return bits;
}

KERNEL(unpool, Longs sums, Matrix out, Longs starts, Ints offsets, Ints places, Ints fields,
       Long slots, Ints peak) {
    if (peak[0] >= INFINITY_BITS) return;
    double units = ldexp(1.0, -unit_exponent(peak, offsets[out.rows * slots], fields));
    EACH(i, out.size) {
        Bag bag = bag_of(i, out, starts, offsets, fields, slots);
        Long part = __double2ll_rn(out[i] * bag.factor * units);
        for (int key = bag.first; key < bag.first + bag.count; key++)
            add_whole(sums[bag.start + places[key] * bag.width], part);
    }
}

// Leaves `sums` as zeros.
KERNEL(join_unpool, Floats rows, Longs sums, Matrix out, Ints offsets, Ints fields, Long slots,
       Ints peak) {
    double unit = ldexp(1.0, unit_exponent(peak, offsets[out.rows * slots], fields));
    bool spoilt = peak[0] >= INFINITY_BITS;
    EACH(i, rows.size) {
        if (spoilt) rows[i] = not_a_number();
        if (!sums[i]) continue;
        rows[i] += (float)(sums[i] * unit);
        sums[i] = 0;
    }
}

KERNEL(mark_keys, Matrix out, Ints offsets, Long slot, Long slots) {
    EACH(i, out.size) {
        Long at = i / out.columns * slots + slot;
        out[i] = i % out.columns < offsets[at + 1] - offsets[at];
    }
}
