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

INLINE float factor_of(Bag bag, int key, Floats weights) {
    return weights.size ? bag.factor * weights[key] : bag.factor;
}

INLINE void pool_bags(Matrix out, Floats rows, Longs starts, Ints offsets, Ints places, Ints fields,
                      Long slots, Floats weights) {
    EACH(i, out.size) {
        Bag bag = bag_of(i, out, starts, offsets, fields, slots);
        float sum = 0;
        for (int key = bag.first; key < bag.first + bag.count; key++)
            sum += rows[bag.start + places[key] * bag.width] * factor_of(bag, key, weights);
        out[i] = sum;
    }
}

KERNEL(pool, Matrix out, Floats rows, Longs starts, Ints offsets, Ints places, Ints fields,
       Long slots) {
    pool_bags(out, rows, starts, offsets, places, fields, slots, {});
}

KERNEL(pool_weighted, Matrix out, Floats rows, Longs starts, Ints offsets, Ints places, Ints fields,
       Long slots, Floats weights) {
    pool_bags(out, rows, starts, offsets, places, fields, slots, weights);
}

// Many threads add to one row's gradient, in no fixed order. So that reruns agree, they add whole
// numbers of a unit: the smallest power of two with which no sum can overflow.

KERNEL(find_peak, Ints peak, Floats x) {
    int own = 0;
    EACH(i, x.size) own = greater(own, magnitude_bits(x[i]));
    if (own > peak[0]) atomicMax(&peak[0], own);
}

KERNEL(find_weighted_peak, Ints peak, Matrix out, Longs starts, Ints offsets, Ints fields,
       Long slots, Floats weights) {
    int own = 0;
    EACH(i, out.size) {
        Bag bag = bag_of(i, out, starts, offsets, fields, slots);
        for (int key = bag.first; key < bag.first + bag.count; key++)
            own = greater(own, magnitude_bits(out[i] * factor_of(bag, key, weights)));
    }
    if (own > peak[0]) atomicMax(&peak[0], own);
}

INLINE int unit_exponent(Ints peak, Long keys, Ints fields) {
    int bits = (peak[0] >> 23) - 126 - 62;
    for (Long terms = keys * (fields.size / FIELD); terms; terms >>= 1) bits++;
    return bits;
}

INLINE void unpool_bags(Longs sums, Matrix out, Longs starts, Ints offsets, Ints places,
                        Ints fields, Long slots, Floats weights, Ints peak) {
    if (peak[0] >= INFINITY_BITS) return;
    double units = ldexp(1.0, -unit_exponent(peak, offsets[out.rows * slots], fields));
    EACH(i, out.size) {
        Bag bag = bag_of(i, out, starts, offsets, fields, slots);
        float gradient = out[i];
        for (int key = bag.first; key < bag.first + bag.count; key++) {
            Long part = __double2ll_rn(gradient * factor_of(bag, key, weights) * units);
            add_whole(sums[bag.start + places[key] * bag.width], part);
        }
    }
}

KERNEL(unpool, Longs sums, Matrix out, Longs starts, Ints offsets, Ints places, Ints fields,
       Long slots, Ints peak) {
    unpool_bags(sums, out, starts, offsets, places, fields, slots, {}, peak);
}

KERNEL(unpool_weighted, Longs sums, Matrix out, Longs starts, Ints offsets, Ints places,
       Ints fields, Long slots, Floats weights, Ints peak) {
    unpool_bags(sums, out, starts, offsets, places, fields, slots, weights, peak);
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

KERNEL(mark_weights, Matrix out, Ints offsets, Long slot, Long slots, Long limit, Floats weights) {
    EACH(i, out.size) {
        Long at = i / out.columns * slots + slot, end = offsets[at + 1];
        Long key = (limit < 0 ? greater(offsets[at], end + limit) : offsets[at]) + i % out.columns;
        out[i] = key < end ? weights[key] : 0.0f;
    }
}
