// What stands round cuBLASLt's products: their padded operands, and the gradient of a bias.
//
// A padded matrix holds floats, or with `bf16` their upper halves.

INLINE Rows<unsigned short> halves(Matrix x) {
    return {{(unsigned short*)x.data, x.size}, x.rows, x.columns};
}

INLINE float load(Matrix x, Long bf16, Long row, Long column) {
    return bf16 ? __int_as_float((unsigned)halves(x)(row, column) << 16) : x(row, column);
}

// To the nearest, and a tie to the even one.
INLINE void store(Matrix x, Long bf16, Long row, Long column, float value) {
    unsigned bits = __float_as_int(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (bf16) halves(x)(row, column) = value == value ? rounded : 0x7fff;
    else x(row, column) = value;
}

KERNEL(pad, Matrix padded, Long bf16, Matrix x) {
    EACH(i, padded.size) {
        Long row = i / padded.columns, column = i % padded.columns;
        store(padded, bf16, row, column, row < x.rows && column < x.columns ? x(row, column) : 0.0f);
    }
}

INLINE Long bias_parts(Matrix padded, Floats parts) {
    return greater(1, lesser(lesser(padded.rows / 16, 128), parts.size / padded.columns));
}

// In the same pass it pads the gradient for the two products that follow.
KERNEL(bias_gradient, Floats parts, Matrix padded, Long bf16, Matrix gradient, Matrix out,
       Long out_bf16, Long relu) {
    Long count = bias_parts(padded, parts);
    EACH(i, count * padded.columns) {
        Long column = i % padded.columns;
        float sum = 0;
        for (Long row = i / padded.columns; row < padded.rows; row += count) {
            float value = 0;
            if (row < gradient.rows && column < gradient.columns) {
                if (relu && load(out, out_bf16, row, column) <= 0) gradient(row, column) = 0;
                else value = gradient(row, column);
            }
            store(padded, bf16, row, column, value);
            sum += value;
        }
        parts[i] = sum;
    }
}

KERNEL(join_bias_gradient, Floats bias, Floats parts, Matrix padded) {
    Long count = bias_parts(padded, parts);
    EACH(i, bias.size) {
        float sum = 0;
        for (Long part = 0; part < count; part++) sum += parts[part * padded.columns + i];
        bias[i] = sum;
    }
}
