// A batch's distinct keys, and the end of a step whose tables are on the device.

KERNEL(clear_cells, Ints owners, Ints shows, Longs clicks) {
    EACH(cell, owners.size) owners[cell] = shows[cell] = clicks[cell] = 0;
}

// Each key space has a hash table of its own, and a key's place is its cell there. Which cell that
// is depends on the order of the threads, but nothing that is computed from it does.
// `spaces` has a row for each slot: the first cell of its key space, and how many that has.
KERNEL(place_keys, Ints places, Ints owners, Words distinct, Ints shows, Longs clicks, Words keys,
       Ints offsets, Matrix labels, Rows<Long> spaces) {
    EACH(bag, labels.rows * spaces.rows) {
        Long first = spaces(bag % spaces.rows, 0), cells = spaces(bag % spaces.rows, 1);
        if (!cells) continue;
        float label = labels.columns ? labels(bag / spaces.rows, 0) : 0.0f;
        Long click = __double2ll_rn(label / CLICK_UNIT);
        for (int i = offsets[bag]; i < offsets[bag + 1]; i++) {
            Long place = first_slot(mix64(keys[i]), cells);
            for (;; place = next_slot(place, cells)) {
                int owner = atomicCAS(&owners[first + place], 0, i + 1);
                if (!owner) distinct[first + place] = keys[i];
                if (!owner || keys[owner - 1] == keys[i]) break;
            }
            places[i] = place;
            atomicAdd(&shows[first + place], 1);
            if (click) add_whole(clicks[first + place], click);
        }
    }
}

// For a store, the keys must lie without gaps. Each gets a number within its key space, in the
// order of the threads again, whose complement replaces its owner. A table's items are the cells.
KERNEL(number_cells, Ints numbers, Ints counts, Vector<Start> starts, Ints spaces) {
    EACH(item, starts[spaces.size].item) {
        Long t = table_of(starts, item), cell = starts[t].key + item - starts[t].item;
        // Of the tables that share a cell, the one that clears it numbers it.
        int owner = numbers[cell];
        if (owner > 0 && atomicCAS(&numbers[cell], owner, 0) == owner)
            numbers[cell] = ~atomicAdd(&counts[spaces[t]], 1);
    }
}

KERNEL(sum_counts, Longs bounds, Ints counts, Ints spaces) {
    EACH(t, bounds.size) {
        Long sum = 0;
        for (Long earlier = 0; earlier < t; earlier++) sum += counts[spaces[earlier]];
        bounds[t] = sum;
    }
}

KERNEL(list_keys, Words keys, Floats key_shows, Floats key_clicks, Ints numbers, Words distinct,
       Ints shows, Longs clicks, Vector<Start> starts, Longs bounds) {
    EACH(item, starts[bounds.size - 1].item) {
        Long t = table_of(starts, item), cell = starts[t].key + item - starts[t].item;
        if (!shows[cell]) continue;
        Long at = bounds[t] + ~numbers[cell];
        keys[at] = distinct[cell];
        key_shows[at] = shows[cell];
        key_clicks[at] = clicks[cell] * CLICK_UNIT;
    }
}

KERNEL(renumber_places, Ints places, Ints numbers, Ints offsets, Rows<Long> spaces) {
    EACH(bag, offsets.size - 1) {
        Long first = spaces(bag % spaces.rows, 0), cells = spaces(bag % spaces.rows, 1);
        for (int i = offsets[bag]; cells && i < offsets[bag + 1]; i++)
            places[i] = ~numbers[first + places[i]];
    }
}

// A batch's offsets as a plan wants them: always present, and from 0.
KERNEL(rebase_offsets, Ints offsets, Ints given) {
    EACH(i, offsets.size) offsets[i] = given.size ? given[i] - given[0] : i;
}

// Stops this step's updates and all later steps, so that the bad step's values can be looked at.
KERNEL(halt_unless_finite, Ints halted, Floats loss, Floats spoilt) {
    EACH(i, 1) halted[0] = !is_finite(loss[0] + spoilt[0]);
}
