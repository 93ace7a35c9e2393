/* An engine is one library with its plan. It runs them as Python's `tuner.load` does, through the
 * library's own `nltsp_size` and `nltsp_steps`.
 *
 * Calls name their arrays by slots: the inputs, the user's weights, the outputs, the mapped
 * weights, the packed weights, the scratch, and a slot that holds zero. */

/* A script of sizing.py's, with the lengths of what it fills. */
typedef struct {
    const int64_t *words;
    size_t value_count, table_words;
    Words faults;
    void **kernels;
} Script;

/* What one call needs of its own. Calls at the same time have one each. */
typedef struct Workspace {
    struct Workspace *next;
    int64_t *values;
    intptr_t *table;
    char **slots;
    size_t *scratch_bytes;
} Workspace;

typedef struct {
    Code code;
    Mapping mapping;
    Script setup, run;
    int (*size)(const int64_t *script, void *const *kernels, int64_t *values, intptr_t *table);
    void (*steps)(intptr_t *table, char **slots, double *ends_us);
    /* `packed` has the size in bytes of each packed weight. The others have indices into the values
     * that the script `run` computes:
     *   inputs, scratch: for each array, the index of its size in bytes
     *   outputs:         for each array, the indices of its extents, and then of its size in bytes
     *   checks:          for each flag, its slot, the index of its offset, and its message */
    Words packed, inputs, outputs, scratch, checks;
    /* The slot in which Winograd's kernel leaves the greatest square of its input, or else -1.
     * From `most_squares` up, the plain kernel repeats the call. */
    int64_t squares_slot, most_squares;
    size_t first_packed, first_scratch, slot_count;
    char **packed_data;
    pthread_mutex_t lock;
    Workspace *spare;
} Engine;

static size_t length(Words words) { return words.end - words.next; }

static nltsp_status take_script(Words *words, void *handle, Script *script) {
    script->words = take_list(words).next;
    script->value_count = take(words), script->table_words = take(words);
    script->faults = take_list(words);
    Words names = take_list(words);
    size_t count = count_lists(names);
    if (!(script->kernels = calloc(count + 1, sizeof *script->kernels)))
        return no_memory(8 * count);
    for (size_t at = 0; at < count; at++) script->kernels[at] = dlsym(handle, take_text(&names));
    return NLTSP_OK;
}

/* Loads a library and its plan into a zeroed engine. Close the engine even if this fails. */
static nltsp_status open_engine(Engine *engine, const Folder *folder, Words words, size_t ports,
                                int threads) {
    engine->code.entry = take_entry(&words), engine->mapping.entry = take_entry(&words);
    TRY(load_code(folder, &engine->code));
    TRY(map_weights(folder, &engine->mapping));
    void *handle = engine->code.handle;
    *(void **)&engine->size = dlsym(handle, "nltsp_size");
    *(void **)&engine->steps = dlsym(handle, "nltsp_steps");
    *(int *)dlsym(handle, "nltsp_threads") = threads;
    TRY(take_script(&words, handle, &engine->setup));
    TRY(take_script(&words, handle, &engine->run));
    engine->packed = take_list(&words), engine->inputs = take_list(&words);
    engine->outputs = take_list(&words), engine->scratch = take_list(&words);
    engine->checks = take_list(&words);
    engine->squares_slot = take(&words), engine->most_squares = take(&words);
    engine->first_packed = ports + 1;
    engine->first_scratch = engine->first_packed + length(engine->packed);
    engine->slot_count = engine->first_scratch + length(engine->scratch) + 1;
    if (!(engine->packed_data = calloc(length(engine->packed) + 1, sizeof(char *))))
        return no_memory(8);
    for (size_t at = 0; at < length(engine->packed); at++)
        if (!(engine->packed_data[at] = allocated(engine->packed.next[at])))
            return no_memory(engine->packed.next[at]);
    return NLTSP_OK;
}

static void close_engine(Engine *engine) {
    for (Workspace *each = engine->spare, *next; each; each = next) {
        for (size_t at = 0; at < length(engine->scratch); at++)
            free(each->slots[engine->first_scratch + at]);
        next = each->next, free(each);
    }
    for (size_t at = 0; engine->packed_data && at < length(engine->packed); at++)
        free(engine->packed_data[at]);
    free(engine->packed_data), free(engine->setup.kernels), free(engine->run.kernels);
    unmap_weights(&engine->mapping), unload_code(&engine->code);
}

static size_t most(size_t a, size_t b) { return a > b ? a : b; }

static nltsp_status take_workspace(Engine *engine, Workspace **taken) {
    pthread_mutex_lock(&engine->lock);
    if ((*taken = engine->spare)) engine->spare = engine->spare->next;
    pthread_mutex_unlock(&engine->lock);
    if (*taken) return NLTSP_OK;
    size_t values = most(engine->setup.value_count, engine->run.value_count);
    size_t table = most(engine->setup.table_words, engine->run.table_words);
    size_t bytes =
        sizeof(Workspace) + 8 * (values + table + engine->slot_count + length(engine->scratch));
    Workspace *own = *taken = calloc(bytes, 1);
    if (!own) return no_memory(bytes);
    own->values = (int64_t *)(own + 1), own->table = (intptr_t *)(own->values + values);
    own->slots = (char **)(own->table + table);
    own->scratch_bytes = (size_t *)(own->slots + engine->slot_count);
    own->slots[engine->first_packed - 1] = engine->mapping.data;
    memcpy(own->slots + engine->first_packed, engine->packed_data,
           length(engine->packed) * sizeof(char *));
    return NLTSP_OK;
}

static void return_workspace(Engine *engine, Workspace *own) {
    pthread_mutex_lock(&engine->lock);
    own->next = engine->spare, engine->spare = own;
    pthread_mutex_unlock(&engine->lock);
}

/* Fills the values and the table of a run. The inputs' ranks have been checked. */
static nltsp_status find_sizes(Engine *engine, Workspace *own, const nltsp_tensor *inputs,
                               size_t count) {
    int64_t *value = own->values;
    for (size_t at = 0; at < count; value += inputs[at++].rank)
        memcpy(value, inputs[at].shape, inputs[at].rank * sizeof *value);
    int fault = engine->size(engine->run.words, engine->run.kernels, own->values, own->table);
    if (fault < 0)
        return fail(NLTSP_BAD_SHAPE,
                    "these shapes are too large for any memory. Give smaller inputs.");
    if (!fault) return NLTSP_OK;
    const char *reason = (const char *)list_at(engine->run.faults, fault - 1).next;
    return fail(NLTSP_BAD_SHAPE, "these shapes are not possible: %.800s. Give other sizes.",
                reason);
}

static nltsp_status make_room(Engine *engine, Workspace *own) {
    for (size_t at = 0; at < length(engine->scratch); at++) {
        size_t bytes = own->values[engine->scratch.next[at]];
        char **slot = &own->slots[engine->first_scratch + at];
        if (*slot && bytes <= own->scratch_bytes[at]) continue;
        /* The room to grow spares a run of rising sizes from touching new pages in each call. */
        bytes += *slot ? bytes / 4 : 0;
        free(*slot);
        if (!(*slot = allocated(own->scratch_bytes[at] = bytes))) return no_memory(bytes);
    }
    return NLTSP_OK;
}

static nltsp_status check_weights(Engine *engine) {
    if (is_intact(&engine->mapping)) return NLTSP_OK;
    return fail(NLTSP_BAD_FILE,
                "%s has been overwritten since the model was opened. Open it again, and "
                "replace such a file by renaming another onto it.",
                engine->mapping.entry.name);
}

/* Makes the calls of a run, once the slots of the ports are filled. */
static nltsp_status make_calls(Engine *engine, Workspace *own) {
    TRY(make_room(engine, own));
    TRY(check_weights(engine));
    engine->steps(own->table, own->slots, NULL);
    TRY(check_weights(engine));
    for (Words checks = engine->checks; checks.next < checks.end;) {
        const char *flag = own->slots[take(&checks)];
        flag += own->values[take(&checks)];
        const char *fault = take_text(&checks);
        if (*(const int32_t *)flag) return fail(NLTSP_BAD_VALUE, "%s", fault);
    }
    return NLTSP_OK;
}

/* Whether Winograd's kernel has met a NaN or a huge number, which it spreads over a whole tile. */
static bool needs_plain_sums(const Engine *engine, const Workspace *own) {
    return engine->squares_slot >= 0 &&
           !(*(const float *)own->slots[engine->squares_slot] < engine->most_squares);
}
