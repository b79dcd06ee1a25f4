// Kernels that work within each row: the interactions, softmax and the losses.

KERNEL(fm_pairs, Floats out, Matrix sums, Matrix vectors) {
    EACH(row, out.size) {
        float total = 0;
        for (Long column = 0; column < sums.columns; column++) {
            float before = 0;
            for (Long i = column; i < vectors.columns; i += sums.columns) {
                total += before * vectors(row, i);
                before += vectors(row, i);
            }
            sums(row, column) = before;
        }
        out[row] = total;
    }
}

KERNEL(fm_gradient, Matrix back, Floats gradient, Matrix sums, Matrix vectors) {
    EACH(i, back.size) {
        Long row = i / back.columns;
        back[i] = (sums(row, i % sums.columns) - vectors[i]) * gradient[row];
    }
}

KERNEL(pair_dots, Matrix out, Matrix x, Long width) {
    EACH(i, out.size) {
        Long row = i / out.columns, later = 1, earlier = i % out.columns;
        while (earlier >= later) earlier -= later++;
        float total = 0;
        for (Long column = 0; column < width; column++)
            total += x(row, later * width + column) * x(row, earlier * width + column);
        out[i] = total;
    }
}

KERNEL(pair_dots_gradient, Matrix back, Matrix gradient, Matrix x, Long width) {
    EACH(i, back.size) {
        Long row = i / back.columns, own = i % back.columns / width;
        float total = 0;
        for (Long other = 0; other < x.columns / width; other++) {
            if (other == own) continue;
            Long later = greater(own, other), pair = later * (later - 1) / 2 + lesser(own, other);
            total += gradient(row, pair) * x(row, other * width + i % width);
        }
        back[i] += total;
    }
}

KERNEL(softmax_rows, Matrix out, Matrix x, Floats losses, Floats labels) {
    EACH(row, x.rows) {
        float largest = x(row, 0), total = 0;
        for (Long i = 0; i < x.columns; i++) largest = fmaxf(largest, x(row, i));
        for (Long i = 0; i < x.columns; i++) total += out(row, i) = expf(x(row, i) - largest);
        for (Long i = 0; i < x.columns; i++) out(row, i) /= total;
        if (!labels.size) continue;
        float label = labels[row];
        bool known = 0 <= label && label < x.columns && label == (Long)label;
        losses[row] = known ? logf(total) - (x(row, (Long)label) - largest) : not_a_number();
    }
}

KERNEL(softmax_gradient, Matrix gradient, Matrix out) {
    EACH(row, out.rows) {
        float mean = 0;
        for (Long i = 0; i < out.columns; i++) mean += gradient(row, i) * out(row, i);
        for (Long i = 0; i < out.columns; i++)
            gradient(row, i) = out(row, i) * (gradient(row, i) - mean);
    }
}

KERNEL(cross_entropy_gradient, Matrix back, Floats gradient, Matrix shares, Floats labels) {
    EACH(i, back.size) {
        Long row = i / back.columns;
        back[i] = (shares[i] - (labels[row] == i % back.columns)) * gradient[row];
    }
}

KERNEL(logistic_mean, Floats loss, Floats logits, Floats labels, Floats weights) {
    EACH_BLOCK(only, 1) {
        double total = 0;
        EACH_IN_BLOCK(row, logits.size) {
            float logit = logits[row];
            float one = fmaxf(logit, 0.0f) - labels[row] * logit + log1pf(expf(-fabsf(logit)));
            total += weights.size ? one * weights[row] : one;
        }
        total = block_sum(total);
        if (!threadIdx.x) loss[0] = total / greater(logits.size, 1);
    }
}

KERNEL(logistic_gradient, Floats out, Floats loss, Floats logits, Floats labels, Floats weights) {
    EACH(row, logits.size) {
        float error = (1 / (1 + expf(-logits[row])) - labels[row]) * (loss[0] / logits.size);
        out[row] = weights.size ? error * weights[row] : error;
    }
}
