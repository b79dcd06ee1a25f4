// Kernels in which a thread makes one number from a few. Each is specified by the twin of the CPU
// kernel with its name.

KERNEL(fill, Floats out, double value) {
    EACH(i, out.size) out[i] = value;
}

KERNEL(add_into, Floats total, Floats part) {
    EACH(i, total.size) total[i] += part[i];
}

KERNEL(check_finite, Floats parts, Floats first, Floats second) {
    float squares = 0;
    EACH(i, first.size) squares += first[i] * first[i];
    EACH(i, second.size) squares += second[i] * second[i];
    squares = block_sum(squares);
    if (!threadIdx.x) parts[blockIdx.x] = squares;
}

KERNEL(join_check_finite, Floats spoilt, Floats parts) {
    EACH_BLOCK(only, 1) {
        float squares = 0;
        EACH_IN_BLOCK(block, gridDim.x) squares += parts[block];
        squares = block_sum(squares);
        if (!threadIdx.x) spoilt[0] = is_finite(squares) ? 0.0f : not_a_number();
    }
}

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, GREATER, EQUAL };

KERNEL(binary, Floats out, Floats a, Floats b, Long kind) {
    EACH(i, out.size) {
        float x = a[i], y = b[i];
        switch (kind) {
            case ADD: out[i] = x + y; break;
            case SUBTRACT: out[i] = x - y; break;
            case MULTIPLY: out[i] = x * y; break;
            case DIVIDE: out[i] = x / y; break;
            case GREATER: out[i] = x > y; break;
            case EQUAL: out[i] = x == y; break;
        }
    }
}

enum { RELU, NEGATIVE, ABS, SQRT, SIGMOID, TANH, EXP, LOG };

KERNEL(unary, Floats out, Floats x, Long kind) {
    EACH(i, out.size) {
        float value = x[i];
        switch (kind) {
            case RELU: out[i] = value < 0 ? 0.0f : value; break;
            case NEGATIVE: out[i] = -value; break;
            case ABS: out[i] = fabsf(value); break;
            case SQRT: out[i] = sqrtf(value); break;
            case SIGMOID: out[i] = 1 / (1 + expf(-value)); break;
            case TANH: out[i] = tanhf(value); break;
            case EXP: out[i] = expf(value); break;
            case LOG: out[i] = logf(value); break;
        }
    }
}

KERNEL(unary_gradient, Floats gradient, Floats x, Floats out, Long kind) {
    EACH(i, out.size) {
        switch (kind) {
            case RELU: gradient[i] *= x[i] > 0; break;
            case NEGATIVE: gradient[i] *= -1; break;
            case ABS: gradient[i] *= (x[i] > 0) - (x[i] < 0); break;
            case SQRT: gradient[i] *= 0.5f / out[i]; break;
            case SIGMOID: gradient[i] *= out[i] * (1 - out[i]); break;
            case TANH: gradient[i] *= 1 - out[i] * out[i]; break;
            case EXP: gradient[i] *= out[i]; break;
            case LOG: gradient[i] *= 1 / x[i]; break;
        }
    }
}

KERNEL(copy_columns, Matrix out, Long to, Matrix x, Long start, Long count) {
    EACH(i, out.rows * count) out(i / count, to + i % count) = x(i / count, start + i % count);
}

KERNEL(take_columns, Matrix out, Matrix x, Ints columns) {
    EACH(i, out.size) out[i] = x(i / out.columns, columns[i % out.columns]);
}

// A column may be taken twice, so one thread has the whole row.
KERNEL(add_to_columns, Matrix back, Matrix gradient, Ints columns) {
    EACH(row, gradient.rows)
        for (Long i = 0; i < columns.size; i++) back(row, columns[i]) += gradient(row, i);
}

// `draws.py`.
INLINE Word draw(Word stream, Long number) {
    return mix64(stream + (Word)(number + 1) * 0x9E3779B97F4A7C15ull);
}

INLINE Word row_stream(Longs clock, Long salt, Long row) {
    return draw(draw(draw(clock[0], clock[1]), salt), clock[2] + row);
}

KERNEL(drop, Matrix out, Matrix x, Longs clock, Long salt, double rate) {
    unsigned threshold = (unsigned)(rate * 4294967296.0);
    float scale = 1 / (1 - rate);
    EACH(i, x.size) {
        unsigned bits = (unsigned)row_stream(clock, salt, i / x.columns);
        bits += (unsigned)(i % x.columns) * 0x9E3779B9u;
        bits = (bits ^ bits >> 16) * 0x21F0AAADu;
        bits = (bits ^ bits >> 15) * 0x735A2D97u;
        out[i] = x[i] * (bits >= threshold ? scale : 0.0f);
    }
}

// Sattolo's shuffle is serial. One thread draws it, so that the order is the CPU's.
KERNEL(draw_cycle, Longs index, Longs clock, Long salt) {
    EACH(only, 1) {
        Word stream = row_stream(clock, salt, 0);
        for (Long i = 0; i < index.size; i++) index[i] = i;
        for (Long i = index.size - 1; i > 0; i--) {
            Long other = draw(stream, i) % (Word)i, kept = index[i];
            index[i] = index[other];
            index[other] = kept;
        }
    }
}

KERNEL(shuffle_rows, Matrix out, Matrix x, Longs index, Long back) {
    EACH(i, x.size) {
        Long moved = index[i / x.columns] * x.columns + i % x.columns;
        out[back ? i : moved] = x[back ? moved : i];
    }
}
