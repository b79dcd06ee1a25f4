// The losses that compare a batch's rows, with the groups and the counts that they need.

INLINE int first_key(Ints offsets, Long row, Long slot, Long slots) {
    Long cell = row * slots + slot;
    return offsets[cell] < offsets[cell + 1] ? offsets[cell] : -1;
}

// Each row searches all others, so the CPU's hash table is not needed.
KERNEL(link_groups, Ints first, Ints following, Ints, Longs keys, Ints offsets, Long slot,
       Long slots) {
    EACH(row, first.size) {
        int own = first_key(offsets, row, slot, slots), earliest = row, next = -1;
        for (Long other = 0; own >= 0 && next < 0 && other < first.size; other++) {
            int place = first_key(offsets, other, slot, slots);
            if (place < 0 || keys[place] != keys[own]) continue;
            earliest = lesser(earliest, other);
            if (other > row) next = other;
        }
        first[row] = earliest;
        following[row] = next;
    }
}

INLINE float& count_of(Matrix counts, Long key, Long line) {
    return counts(line, draw(key, line) % (Word)counts.columns);
}

// One thread counts for each hash, since floats cannot be added in any order.
KERNEL(count_keys, Matrix counts, Floats seen, Floats weights, Long window, Longs keys,
       Ints offsets, Long slot, Long slots) {
    EACH_BLOCK(only, 1) {
        bool halves = seen[0] >= window;
        EACH_IN_BLOCK(i, halves ? counts.size : 0) counts[i] /= 2;
        __syncthreads();
        if (!threadIdx.x) seen[0] = (halves ? seen[0] / 2 : seen[0]) + weights.size;
        EACH_IN_BLOCK(line, counts.rows) {
            for (Long row = 0; row < weights.size; row++) {
                int place = first_key(offsets, row, slot, slots);
                if (place >= 0 && weights[row] > 0) count_of(counts, keys[place], line) += 1;
            }
        }
    }
}

KERNEL(read_counts, Floats out, Matrix counts, Longs keys, Ints offsets, Long slot, Long slots) {
    EACH(row, out.size) {
        int place = first_key(offsets, row, slot, slots);
        float least = place < 0 ? 1.0f : count_of(counts, keys[place], 0);
        for (Long line = 1; place >= 0 && line < counts.rows; line++)
            least = fminf(least, count_of(counts, keys[place], line));
        out[row] = fmaxf(least, 1.0f);
    }
}

KERNEL(pairwise_losses, Floats out, Floats totals, Floats scores, Floats labels, Floats weights,
       Ints first, Ints following) {
    EACH(row, out.size) {
        float loss = 0, total = 0;
        for (int other = first[row]; other >= 0; other = following[other]) {
            if (!(labels[row] > labels[other])) continue;
            float gap = scores[other] - scores[row];
            loss += weights[other] * (fmaxf(gap, 0.0f) + log1pf(expf(-fabsf(gap))));
            total += weights[other];
        }
        totals[row] = total ? total : 1.0f;
        out[row] = loss / totals[row];
    }
}

KERNEL(pairwise_gradient, Floats back, Floats gradient, Floats totals, Floats scores, Floats labels,
       Floats weights, Ints first, Ints following) {
    EACH(row, back.size) {
        float sum = 0;
        for (int other = first[row]; other >= 0; other = following[other]) {
            bool is_above = labels[row] > labels[other];
            Long high = is_above ? row : other, low = is_above ? other : row;
            if (!(labels[high] > labels[low])) continue;
            float pull = gradient[high] / totals[high] * weights[low];
            sum += (is_above ? -pull : pull) / (1 + expf(scores[high] - scores[low]));
        }
        back[row] = sum;
    }
}

struct Candidates {
    Matrix queries, items;
    Floats shifts;
    Ints first;

    INLINE bool is_duplicate(Long query, Long item) const {
        return item != query && first[item] == first[query];
    }
    INLINE float score(Long query, Long item) const {
        float total = shifts[item];
        for (Long i = 0; i < items.columns; i++) total += queries(query, i) * items(item, i);
        return total;
    }
    // The slope of a query's loss in an item's score.
    INLINE float slope(Floats totals, Long query, Long item) const {
        if (is_duplicate(query, item)) return 0;
        return expf(score(query, item) - totals[query]) - (query == item);
    }
};

KERNEL(in_batch_losses, Floats out, Floats totals, Matrix queries, Matrix items, Floats shifts,
       Ints first) {
    Candidates all = {queries, items, shifts, first};
    EACH(query, out.size) {
        float own = all.score(query, query), largest = own, sum = 0;
        for (Long item = 0; item < out.size; item++) {
            if (all.is_duplicate(query, item)) continue;
            float score = all.score(query, item), peak = fmaxf(largest, score);
            sum = sum * expf(largest - peak) + expf(score - peak);
            largest = peak;
        }
        totals[query] = largest + logf(sum);
        out[query] = totals[query] - own;
    }
}

// A block makes one row's gradient as a query, or as an item. Its threads take turns at a slope
// each and at a column each, so that no slope is computed twice for a row.
KERNEL(in_batch_gradient, Matrix to_queries, Matrix to_items, Floats gradient, Floats totals,
       Matrix queries, Matrix items, Floats shifts, Ints first) {
    __shared__ float slopes[THREADS];
    Candidates all = {queries, items, shifts, first};
    Long rows = items.rows;
    EACH_BLOCK(task, 2 * rows) {
        bool as_query = task < rows;
        Long row = task % rows;
        Matrix out = as_query ? to_queries : to_items, others = as_query ? items : queries;
        for (Long top = 0; top < rows; top += THREADS) {
            Long count = lesser(THREADS, rows - top);
            __syncthreads();
            EACH_IN_BLOCK(i, count) {
                Long query = as_query ? row : top + i, item = as_query ? top + i : row;
                slopes[i] = all.slope(totals, query, item) * gradient[query];
            }
            __syncthreads();
            EACH_IN_BLOCK(column, out.columns) {
                float sum = top ? out(row, column) : 0.0f;
                for (Long i = 0; i < count; i++) sum += slopes[i] * others(top + i, column);
                out(row, column) = sum;
            }
        }
    }
}
