// Kernels that work down the columns: reductions and batch normalisation.

enum { SUM, MEAN, MAX };

INLINE Long run_of(Matrix whole, Matrix brief) { return whole.rows / greater(brief.rows, 1); }

// Where the run of a number of the brief matrix begins in the whole one.
INLINE Long run_start(Long i, Long run, Long columns) {
    return i / columns * run * columns + i % columns;
}

KERNEL(reduce_runs, Matrix brief, Matrix whole, Long kind) {
    Long run = run_of(whole, brief), stride = brief.columns;
    float scale = kind == MEAN && run ? 1.0f / run : 1.0f;
    if (kind != MAX && run >= THREADS) {
        EACH_BLOCK(i, brief.size) {
            double total = 0;
            EACH_IN_BLOCK(j, run) total += whole[run_start(i, run, stride) + j * stride];
            total = block_sum(total);
            if (!threadIdx.x) brief[i] = total * scale;
        }
        return;
    }
    EACH(i, brief.size) {
        Long first = run_start(i, run, stride);
        float total = run ? whole[first] * scale : 0.0f;
        for (Long j = 1; j < run; j++) {
            float value = whole[first + j * stride];
            if (kind != MAX) total += value * scale;
            else if (value > total || value != value) total = value;
        }
        brief[i] = total;
    }
}

KERNEL(repeat_runs, Matrix whole, Matrix brief, Long kind) {
    Long run = run_of(whole, brief);
    float scale = kind == MEAN && run ? 1.0f / run : 1.0f;
    EACH(i, whole.size) whole[i] = brief(i / whole.columns / run, i % whole.columns) * scale;
}

KERNEL(max_gradient, Matrix back, Matrix gradient, Matrix whole, Matrix brief) {
    Long run = run_of(whole, brief);
    EACH(i, brief.size) {
        float left = gradient[i];
        for (Long j = 0; j < run; j++) {
            Long at = run_start(i, run, brief.columns) + j * brief.columns;
            left -= back[at] = whole[at] == brief[i] ? left : 0.0f;
        }
    }
}

KERNEL(measure_columns, Floats mean, Floats variance, Matrix x) {
    EACH_BLOCK(column, x.columns) {
        double sum = 0, squares = 0, part = 1.0 / greater(x.rows, 1);
        EACH_IN_BLOCK(row, x.rows) sum += x(row, column);
        float middle = block_sum(sum) * part;
        EACH_IN_BLOCK(row, x.rows) squares += (x(row, column) - middle) * (x(row, column) - middle);
        squares = block_sum(squares);
        if (threadIdx.x) continue;
        mean[column] = middle;
        variance[column] = squares * part;
    }
}

KERNEL(track_columns, Floats mean, Floats variance, Matrix x, Floats means, Floats variances,
       Floats seen) {
    EACH_BLOCK(only, 1) {
        float rows = 0.9 * seen[0] + x.rows;
        int unusable = x.rows < 2;
        EACH_IN_BLOCK(i, x.columns) unusable |= !is_finite(variance[i]);
        if (block_sum(unusable) > 0) return;
        float rate = x.rows / rows;
        EACH_IN_BLOCK(i, x.columns) {
            means[i] += (mean[i] - means[i]) * rate;
            variances[i] = variances[i] * (1 - rate) + variance[i] * x.rows / (x.rows - 1) * rate;
        }
        if (!threadIdx.x) seen[0] = rows;
    }
}

INLINE float inverse_root(float variance) { return 1 / sqrtf(variance + 1e-5f); }

KERNEL(normalize, Matrix out, Matrix x, Floats mean, Floats variance, Floats root, Floats gain,
       Floats bias) {
    EACH(i, root.size) root[i] = inverse_root(variance[i]);
    EACH(at, x.size) {
        Long i = at % x.columns;
        out[at] = (x[at] - mean[i]) * inverse_root(variance[i]) * gain[i] + bias[i];
    }
}

KERNEL(normalize_gradient, Matrix back, Floats gains, Floats biases, Matrix x, Floats mean,
       Floats root, Floats gain) {
    EACH_BLOCK(i, x.columns) {
        double products = 0, sum = 0;
        EACH_IN_BLOCK(row, x.rows) {
            products += back(row, i) * (x(row, i) - mean[i]) * root[i];
            sum += back(row, i);
        }
        float of_gain = block_sum(products), of_bias = block_sum(sum);
        EACH_IN_BLOCK(row, x.rows) {
            float common = (of_bias + (x(row, i) - mean[i]) * root[i] * of_gain) / x.rows;
            back(row, i) = gain[i] * root[i] * (back(row, i) - common);
        }
        if (threadIdx.x) continue;
        gains[i] = of_gain;
        biases[i] = of_bias;
    }
}
