// Matrix products. They are our own because CuPy refuses cuBLAS calls while a graph is captured.
//
// A block makes a tile of 64 by 64. Each of its 8 warps has 16 rows and 32 columns of that, and a
// thread holds its 16 sums where the tensor cores' m16n8k16 instruction puts them, in fp32 too.

enum { A_TRANSPOSED = 1, B_TRANSPOSED = 2, WITH_RELU = 4 };
constexpr int TILE = 64, DEPTH = 32;
// The padding puts the 32 pairs that a warp reads at once into different banks.
constexpr int PITCH = DEPTH + 8;
// A weight gradient has few tiles and a long sum, which is cut into parts of at least this depth.
constexpr int PART_DEPTH = 256;

#ifdef __CUDACC__
INLINE unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE void multiply_bf16(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

typedef float Panel[TILE][PITCH];

// Lines from `first` on, between two depths. Neighbouring threads read neighbouring floats.
INLINE void load_panel(Panel& panel, Matrix x, bool lines_are_rows, Long first, Long from, Long to) {
#pragma unroll
    for (int turn = 0; turn < TILE * DEPTH / THREADS; turn++) {
        int i = turn * THREADS + threadIdx.x;
        int line = lines_are_rows ? i / DEPTH : i % TILE, k = lines_are_rows ? i % DEPTH : i / TILE;
        float value = 0;
        if (from + k < to && first + line < (lines_are_rows ? x.rows : x.columns))
            value = lines_are_rows ? x(first + line, from + k) : x(from + k, first + line);
        panel[line][k] = value;
    }
}

// It depends on the shapes alone, so the order of every sum does too.
INLINE Long parts_of(Matrix out, Matrix a, Floats parts, Long flags) {
    if (!(flags & A_TRANSPOSED) || !out.size) return 1;
    return greater(1, lesser(a.rows / PART_DEPTH, parts.size / out.size));
}

INLINE float finish(float sum, Floats bias, Long column, Long flags) {
    if (bias.size) sum += bias[column];
    return (flags & WITH_RELU) && sum < 0 ? 0.0f : sum;
}

template <bool bf16> INLINE void product(Matrix out, Matrix a, Matrix b, Floats bias, Floats parts,
                                         Long flags) {
    __shared__ Panel left, right;
    Long depth = flags & A_TRANSPOSED ? a.rows : a.columns, count = parts_of(out, a, parts, flags);
    Long part_depth = ceiling(ceiling(depth, count), DEPTH) * DEPTH;
    Long across = ceiling(out.columns, TILE), tiles = across * ceiling(out.rows, TILE);
    int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    int m = warp / 2 * 16 + group, n = warp % 2 * 32;
    EACH_BLOCK(task, tiles * count) {
        Long part = task / tiles, top = task % tiles / across * TILE, edge = task % across * TILE;
        Long end = lesser((part + 1) * part_depth, depth);
        float sums[4][4] = {};
        for (Long from = part * part_depth; from < end; from += DEPTH) {
            __syncthreads();
            load_panel(left, a, !(flags & A_TRANSPOSED), top, from, end);
            load_panel(right, b, flags & B_TRANSPOSED, edge, from, end);
            __syncthreads();
            if constexpr (bf16) {
#pragma unroll
                for (int k = pair; k < pair + DEPTH; k += 16) {
                    unsigned upper[4];
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        const float* two = &left[m + i % 2 * 8][k + i / 2 * 8];
                        upper[i] = pack_bf16(two[0], two[1]);
                    }
#pragma unroll
                    for (int j = 0; j < 4; j++) {
                        const float* line = &right[n + 8 * j + group][k];
                        unsigned lower[2] = {pack_bf16(line[0], line[1]),
                                             pack_bf16(line[8], line[9])};
                        multiply_bf16(sums[j], upper, lower);
                    }
                }
            } else {
                for (int k = 0; k < DEPTH; k++)
#pragma unroll
                    for (int i = 0; i < 16; i++)
                        sums[i / 4][i % 4] +=
                            left[m + i % 4 / 2 * 8][k] * right[n + i / 4 * 8 + pair + i % 2][k];
            }
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            Long row = top + m + i % 4 / 2 * 8, column = edge + n + i / 4 * 8 + pair + i % 2;
            if (row >= out.rows || column >= out.columns) continue;
            float sum = sums[i / 4][i % 4];
            if (count == 1) out(row, column) = finish(sum, bias, column, flags);
            else parts[part * out.size + row * out.columns + column] = sum;
        }
    }
}

KERNEL(matmul_fp32, Matrix out, Matrix a, Matrix b, Floats bias, Floats parts, Long flags) {
    product<false>(out, a, b, bias, parts, flags);
}

KERNEL(matmul_bf16, Matrix out, Matrix a, Matrix b, Floats bias, Floats parts, Long flags) {
    product<true>(out, a, b, bias, parts, flags);
}

INLINE float sum_of_parts(Floats parts, Long count, Long size, Long i) {
    float sum = 0;
    for (Long part = 0; part < count; part++) sum += parts[part * size + i];
    return sum;
}

KERNEL(join_matmul, Matrix out, Matrix a, Floats bias, Floats parts, Long flags) {
    Long count = parts_of(out, a, parts, flags);
    EACH(i, count > 1 ? out.size : 0)
        out[i] = finish(sum_of_parts(parts, count, out.size, i), bias, i % out.columns, flags);
}

INLINE Long bias_parts(Matrix gradient, Floats parts) {
    return greater(1, lesser(lesser(gradient.rows / 16, 128), parts.size / gradient.columns));
}

KERNEL(bias_gradient, Floats bias, Matrix gradient, Matrix out, Long relu, Floats parts) {
    Long count = bias_parts(gradient, parts);
    EACH(i, count * bias.size) {
        Long column = i % bias.size;
        float sum = 0;
        for (Long row = i / bias.size; row < gradient.rows; row += count) {
            if (relu && out(row, column) <= 0) gradient(row, column) = 0;
            else sum += gradient(row, column);
        }
        (count == 1 ? bias : parts)[i] = sum;
    }
}

KERNEL(join_bias_gradient, Floats bias, Matrix gradient, Floats parts) {
    Long count = bias_parts(gradient, parts);
    EACH(i, count > 1 ? bias.size : 0) bias[i] = sum_of_parts(parts, count, bias.size, i);
}
