// The kernels of transformer layers: transposes, gated activations, layer normalisation and
// self-attention. None needs the CPU's working memory.

KERNEL(swap_axes, Floats out, Floats x, Long first, Long second, Long inner) {
    EACH(i, out.size) {
        Long run = i / inner, outer = run / first / second;
        out[i] = x[((outer * first + run % first) * second + run / first % second) * inner + i % inner];
    }
}

enum { GELU, SILU, LEAKY_RELU };

struct Gate {
    float value, slope;
};

INLINE Gate gate_of(float x, Long kind) {
    if (kind == GELU) return {erfcf(x * -0.70710678f) / 2, 0.39894228f * expf(x * x / -2)};
    if (kind == LEAKY_RELU) return {x > 0 ? 1.0f : 0.01f, 0.0f};
    float value = 1 / (1 + expf(-x));
    return {value, value * (1 - value)};
}

KERNEL(gated, Floats out, Floats x, Long kind) {
    EACH(i, x.size) out[i] = x[i] * gate_of(x[i], kind).value;
}

KERNEL(gated_gradient, Floats gradient, Floats x, Long kind) {
    EACH(i, x.size) {
        Gate gate = gate_of(x[i], kind);
        gradient[i] *= gate.value + x[i] * gate.slope;
    }
}

INLINE float normal_of(Matrix x, Matrix moments, Long line, Long i) {
    return (x(line, i) - moments(line, 0)) * moments(line, 1);
}

KERNEL(normalize_lines, Matrix out, Matrix moments, Matrix x, Floats gain, Floats bias) {
    EACH(line, x.rows) {
        float sum = 0, squares = 0;
        for (Long i = 0; i < x.columns; i++) sum += x(line, i);
        float mean = moments(line, 0) = sum / x.columns;
        for (Long i = 0; i < x.columns; i++) squares += (x(line, i) - mean) * (x(line, i) - mean);
        moments(line, 1) = 1 / sqrtf(squares / x.columns + 1e-5f);
        for (Long i = 0; i < x.columns; i++)
            out(line, i) = normal_of(x, moments, line, i) * gain[i] + bias[i];
    }
}

KERNEL(normalize_lines_gradient, Matrix back, Floats gains, Floats biases, Matrix gradient,
       Matrix moments, Matrix x, Floats gain) {
    EACH(line, x.rows) {
        float sum = 0, product = 0;
        for (Long i = 0; i < x.columns; i++) {
            sum += gradient(line, i) * gain[i];
            product += gradient(line, i) * gain[i] * normal_of(x, moments, line, i);
        }
        for (Long i = 0; i < x.columns; i++) {
            float common = (sum + normal_of(x, moments, line, i) * product) / x.columns;
            back(line, i) = (gradient(line, i) * gain[i] - common) * moments(line, 1);
        }
    }
    EACH_BLOCK(i, x.columns) {
        double sum = 0, product = 0;
        EACH_IN_BLOCK(line, x.rows) {
            sum += gradient(line, i);
            product += gradient(line, i) * normal_of(x, moments, line, i);
        }
        sum = block_sum(sum), product = block_sum(product);
        if (!threadIdx.x) biases[i] = sum, gains[i] = product;
    }
}

constexpr int LENGTH_MAX = 2048;
enum { QUERY, KEY, VALUE };

// One head of one row.
struct Head {
    Matrix x, mask;
    Long row, first, width, depth;
    float scale;

    // Where a place's float lies in a row of the input, and of the output.
    INLINE Long in(Long place, int part, Long k) const {
        return (3 * place + part) * width + first + k;
    }
    INLINE Long out(Long place, Long k) const { return place * width + first + k; }
    INLINE bool meet(Long query, Long key) const { return mask(row, query) && mask(row, key); }

    INLINE float score(Long query, Long key) const {
        float sum = 0;
        for (Long k = 0; k < depth; k++) sum += x(row, in(query, QUERY, k)) * x(row, in(key, KEY, k));
        return sum * scale;
    }

    INLINE float share_gradient(Matrix gradient, Long query, Long key) const {
        float sum = 0;
        for (Long k = 0; k < depth; k++)
            sum += gradient(row, out(query, k)) * x(row, in(key, VALUE, k));
        return sum;
    }

    // A query's shares are exp(score - peak) / total.
    INLINE void measure(Long query, float& peak, float& total) const {
        peak = -__int_as_float(INFINITY_BITS), total = 0;
        for (Long key = 0; key < mask.columns; key++)
            if (meet(query, key)) peak = fmaxf(peak, score(query, key));
        for (Long key = 0; key < mask.columns; key++)
            if (meet(query, key)) total += expf(score(query, key) - peak);
    }
};

INLINE Head head_of(Long task, Matrix x, Matrix mask, Long heads) {
    Long width = x.columns / mask.columns / 3, depth = width / heads;
    return {x, mask, task / heads, task % heads * depth, width, depth, 1 / sqrtf(depth)};
}

KERNEL(attend, Matrix out, Matrix x, Matrix mask, Floats, Long heads) {
    EACH(i, mask.size * heads) {
        Head head = head_of(i / mask.columns, x, mask, heads);
        Long query = i % mask.columns;
        float peak, total;
        head.measure(query, peak, total);
        for (Long k = 0; k < head.depth; k++) out(head.row, head.out(query, k)) = 0;
        for (Long key = 0; key < mask.columns; key++) {
            if (!head.meet(query, key)) continue;
            float share = expf(head.score(query, key) - peak) / total;
            for (Long k = 0; k < head.depth; k++)
                out(head.row, head.out(query, k)) += share * x(head.row, head.in(key, VALUE, k));
        }
    }
}

// A block has a head. A thread takes a place first as a query, and then as a key.
KERNEL(attend_gradient, Matrix back, Matrix gradient, Matrix x, Matrix mask, Floats, Long heads) {
    __shared__ float peaks[LENGTH_MAX], totals[LENGTH_MAX], means[LENGTH_MAX];
    EACH_BLOCK(task, mask.rows * heads) {
        Head head = head_of(task, x, mask, heads);
        Long row = head.row;
        auto share = [&](Long query, Long key) {
            return expf(head.score(query, key) - peaks[query]) / totals[query];
        };
        auto slope = [&](Long query, Long key) {
            float centred = head.share_gradient(gradient, query, key) - means[query];
            return share(query, key) * centred * head.scale;
        };
        __syncthreads();
        EACH_IN_BLOCK(query, mask.columns) {
            head.measure(query, peaks[query], totals[query]);
            means[query] = 0;
            for (Long key = 0; key < mask.columns; key++)
                if (head.meet(query, key))
                    means[query] += share(query, key) * head.share_gradient(gradient, query, key);
        }
        __syncthreads();
        EACH_IN_BLOCK(own, mask.columns) {
            for (Long i = 0; i < 3 * head.depth; i++) back(row, head.in(own, i % 3, i / 3)) = 0;
            for (Long other = 0; other < mask.columns; other++) {
                if (!head.meet(own, other)) continue;
                float as_query = slope(own, other), as_key = slope(other, own);
                float as_value = share(other, own);
                for (Long k = 0; k < head.depth; k++) {
                    back(row, head.in(own, QUERY, k)) += as_query * x(row, head.in(other, KEY, k));
                    back(row, head.in(own, KEY, k)) += as_key * x(row, head.in(other, QUERY, k));
                    back(row, head.in(own, VALUE, k)) += as_value * gradient(row, head.out(other, k));
                }
            }
        }
    }
}
