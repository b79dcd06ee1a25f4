// Tables in device memory. A table's rows lie side by side in the order of their arrival, with the
// cells of `records.py`, and an open-addressed index leads from a key's hash to its row.

// `layout.TABLE`.
struct Settings {
    Long width, row_bytes, optimizer, frozen, salt, sweep_every_steps;
    double decay;
    float click_weight, admit_after, init_range, lr, l2, own0, own1, own2;
    Long is_half, half_state, row_state;
};

// The index has twice as many slots as there is room for rows. A slot is 0 or a row plus 1.
struct Home {
    int* index;
    Word* hashes;
    float* cells;
    Long capacity;
};

// Where a table's part of a pull begins: among all items, among the keys, and among the floats.
// Tables of one key space have items of their own but share their keys.
struct Start {
    Long item, key, value;
};

enum { LAST_STEP, SHOWS, CLICKS, WEIGHTS };
enum { ROWWISE_ADAGRAD, ADAGRAD, ROW_ADAM, ROW_SGD, FTRL };
// Clicks are added up as whole numbers of this unit.
constexpr double CLICK_UNIT = 1.0 / (1 << 20);

INLINE Long first_slot(Word hash, Long slots) { return ((hash >> 32) * (Word)slots) >> 32; }
INLINE Long next_slot(Long slot, Long slots) { return slot + 1 < slots ? slot + 1 : 0; }

INLINE int find_row(const Home& home, Word hash) {
    Long slots = 2 * home.capacity;
    if (!slots) return -1;
    for (Long slot = first_slot(hash, slots);; slot = next_slot(slot, slots)) {
        int row = home.index[slot] - 1;
        if (row < 0 || home.hashes[row] == hash) return row;
    }
}

// The keys that enter at one time are distinct and new, so any free slot will do.
INLINE void enter_row(const Home& home, int row) {
    Long slots = 2 * home.capacity, slot = first_slot(home.hashes[row], slots);
    while (atomicCAS(&home.index[slot], 0, row + 1)) slot = next_slot(slot, slots);
}

INLINE float* cells_of(const Home& home, const Settings& table, int row) {
    CHECK(0 <= row && row < home.capacity);
    return home.cells + row * (table.row_bytes / 4 - 1);
}

INLINE Long table_of(Vector<Start> starts, Long item) {
    Long low = 0, high = starts.size - 1;
    while (high - low > 1) {
        Long middle = (low + high) / 2;
        if (starts[middle].item <= item) low = middle;
        else high = middle;
    }
    return low;
}

INLINE float first_value(const Settings& table, Word hash, Long i) {
    Long bits = (Long)mix64(mix64(hash ^ table.salt) + i * 0x1E3779B97F4A7C15ull) >> 40;
    return (float)(2 * bits + 1) * (1.0f / (1 << 24)) * table.init_range;
}

// The rules of `kernels/optimizers.py`. A row's state follows its weights.
INLINE void optimize(const Settings& table, float* w, const float* gradient, float lr, Long steps) {
    Long width = table.width;
    float *state = w + width, l2 = table.l2;
    if (table.optimizer == ROWWISE_ADAGRAD) {
        float squares = 0;
        for (Long i = 0; i < width; i++) {
            float g = gradient[i] + l2 * w[i];
            squares += g * g;
        }
        state[0] += squares / width;
        lr /= sqrtf(state[0] + table.own1) + table.own0;
    }
    float unbias1 = 1, unbias2 = 1;
    if (table.optimizer == ROW_ADAM) {
        unbias1 = 1 / (1 - pow((double)table.own1, (double)steps));
        unbias2 = 1 / (1 - pow((double)table.own2, (double)steps));
    }
    for (Long i = 0; i < width; i++) {
        float g = gradient[i] + l2 * w[i];
        if (table.optimizer == ADAGRAD) {
            state[i] += g * g;
            w[i] -= lr * g / (sqrtf(state[i] + table.own1) + table.own0);
        } else if (table.optimizer == ROW_ADAM) {
            float &mean = state[i], &square = state[width + i];
            mean = table.own1 * mean + (1 - table.own1) * g;
            square = table.own2 * square + (1 - table.own2) * g * g;
            w[i] -= lr * unbias1 * mean / (sqrtf(unbias2 * square) + table.own0);
        } else if (table.optimizer == FTRL) {
            float beta = table.own0, l1 = lr * table.own1, before = state[width + i];
            float squares = before + gradient[i] * gradient[i];
            float linear = before > 0 ? state[i] : -beta * w[i];
            linear = linear + lr * gradient[i] - (sqrtf(squares) - sqrtf(before)) * w[i];
            w[i] = (fminf(fmaxf(linear, -l1), l1) - linear) / (sqrtf(squares) + (beta + lr * l2));
            state[i] = linear;
            state[width + i] = squares;
        } else {
            w[i] -= lr * g;
        }
    }
}

// `which` is a table whose index is empty.
KERNEL(index_rows, Vector<Home> homes, Ints counts, Longs which) {
    EACH(row, counts[which[0]]) enter_row(homes[which[0]], row);
}

// Copy out the rows, and note each one's number or -1. Where there are `shows`, an item with none
// is a gap. `training` is one flag.
KERNEL(pull_rows, Floats rows, Ints found, Vector<Settings> tables, Vector<Home> homes,
       Vector<Start> starts, Words keys, Ints shows, Ints training) {
    EACH(item, starts[tables.size].item) {
        Long t = table_of(starts, item), place = item - starts[t].item, key = starts[t].key + place;
        if (shows.size && !shows[key]) continue;
        const Settings table = tables[t];
        Word hash = mix64(keys[key]);
        int row = found[item] = find_row(homes[t], hash);
        const float* weights = row < 0 ? 0 : cells_of(homes[t], table, row) + WEIGHTS;
        bool fresh = training[0] && !table.frozen;
        Long first = starts[t].value + place * table.width;
        for (Long i = 0; i < table.width; i++)
            rows[first + i] = weights ? weights[i] : fresh ? first_value(table, hash, i) : 0.0f;
    }
}

// Follows a pull of the same items. `step` is the steps so far, and the factor on the rates.
KERNEL(push_rows, Ints counts, Floats gradients, Ints found, Vector<Settings> tables,
       Vector<Home> homes, Vector<Start> starts, Words keys, Ints shows, Longs clicks,
       Vector<double> step) {
    EACH(item, starts[tables.size].item) {
        Long t = table_of(starts, item), place = item - starts[t].item, key = starts[t].key + place;
        if (!shows[key] || tables[t].frozen) continue;
        const Settings table = tables[t];
        const Home home = homes[t];
        Long steps = (Long)step[0];
        bool is_new = found[item] < 0;
        int row = is_new ? atomicAdd(&counts[t], 1) : found[item];
        // Room that no row has had holds zeros.
        float *cells = cells_of(home, table, row), decay = 1;
        unsigned& last_step = ((unsigned*)cells)[LAST_STEP];
        if (is_new) {
            Word hash = home.hashes[row] = mix64(keys[key]);
            for (Long i = 0; i < table.width; i++) cells[WEIGHTS + i] = first_value(table, hash, i);
            enter_row(home, row);
        } else if (table.decay < 1) {
            Long sweeps = steps / table.sweep_every_steps - last_step / table.sweep_every_steps;
            decay = pow(table.decay, (double)greater(sweeps, 0));
        }
        cells[SHOWS] = cells[SHOWS] * decay + shows[key];
        cells[CLICKS] = cells[CLICKS] * decay + (float)(clicks[key] * CLICK_UNIT);
        last_step = greater(steps, last_step);
        const float* gradient = &gradients[starts[t].value + place * table.width];
        optimize(table, cells + WEIGHTS, gradient, table.lr * (float)step[1], steps + 1);
    }
}
