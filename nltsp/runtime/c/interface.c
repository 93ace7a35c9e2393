/* The functions of nltsp.h. */

struct nltsp_model {
    nltsp_description about;
    void *plan;
    nltsp_port *ports;
    /* If there are two, the first is Winograd's kernel. The second is the plain one, which repeats
     * any call whose input is unsafe for Winograd. */
    Engine engines[2];
    int engine_count;
    /* The copies of the user's weights. Runs share the lock, and nltsp_prepare has it alone. */
    char **weights;
    bool is_prepared;
    pthread_rwlock_t lock;
};

static size_t fixed_bytes(const nltsp_port *port) {
    size_t bytes = port->element_bytes;
    for (int axis = 0; axis < port->rank; axis++) bytes *= port->shape[axis];
    return bytes;
}

static nltsp_status describe(nltsp_model *model, Words *variant) {
    nltsp_description *about = &model->about;
    Words inputs = take_list(variant), weights = take_list(variant), outputs = take_list(variant);
    about->input_count = count_lists(inputs), about->weight_count = count_lists(weights);
    about->output_count = count_lists(outputs);
    size_t count = about->input_count + about->weight_count + about->output_count;
    nltsp_port *next = model->ports = calloc(count, sizeof *next);
    if (!next || !(model->weights = calloc(about->weight_count + 1, sizeof(char *))))
        return no_memory(count * sizeof *next);
    take_ports(inputs, next), about->inputs = next, next += about->input_count;
    take_ports(weights, next), about->weights = next, next += about->weight_count;
    take_ports(outputs, next), about->outputs = next;
    for (size_t at = 0; at < about->weight_count; at++) {
        size_t bytes = fixed_bytes(&about->weights[at]);
        if (!(model->weights[at] = allocated(bytes))) return no_memory(bytes);
    }
    return NLTSP_OK;
}

static nltsp_status open_in(const Folder *folder, nltsp_options options, nltsp_model *model) {
    nltsp_description *about = &model->about;
    Words variants = {0}, variant = {0};
    TRY(read_plan(folder, &model->plan, &variants));
    TRY(choose(variants, &variant, &about->target));
    int tuned_for = take(&variant), cpus = available_cpus();
    about->threads = options.threads ? options.threads : tuned_for < cpus ? tuned_for : cpus;
    TRY(describe(model, &variant));
    size_t ports = about->input_count + about->weight_count + about->output_count;
    if (count_lists(variant) > 1 && !options.has_trained_weights) take_list(&variant);
    while (variant.next < variant.end)
        TRY(open_engine(&model->engines[model->engine_count++], folder, take_list(&variant), ports,
                        about->threads));
    return about->weight_count ? NLTSP_OK : nltsp_prepare(model, NULL, 0);
}

static nltsp_status open_once(const Folder *folder, nltsp_options options, nltsp_model **opened) {
    nltsp_model *model = calloc(1, sizeof *model);
    if (!model) return no_memory(sizeof *model);
    pthread_rwlock_init(&model->lock, NULL);
    for (int at = 0; at < 2; at++) pthread_mutex_init(&model->engines[at].lock, NULL);
    nltsp_status status = open_in(folder, options, model);
    if (status == NLTSP_OK) *opened = model;
    else nltsp_close(model);
    return status;
}

nltsp_status nltsp_open(const char *path, const nltsp_options *options, nltsp_model **model) {
    if (model) *model = NULL;
    if (!path || !model)
        return fail(NLTSP_BAD_CALL,
                    "nltsp_open got a null pointer. Give it a folder and a place for the model.");
    if (options && options->threads < 0)
        return fail(NLTSP_BAD_CALL, "threads is %d. Give 0 or more.", options->threads);
    Folder folder = {path, open(path, O_PATH | O_DIRECTORY | O_CLOEXEC)};
    if (folder.descriptor < 0)
        return fail(NLTSP_BAD_FILE,
                    "cannot open %.400s: %s. Give the --out folder of a finished run.", path,
                    strerror(errno));
    nltsp_status status;
    /* Files that do not match may be of two exports, if one has just replaced the other. */
    for (bool is_replaced = true; is_replaced;) {
        struct stat before, after;
        int held = open_current(&folder, PLAN, &before);
        status = open_once(&folder, options ? *options : (nltsp_options){0}, model);
        int now = open_current(&folder, PLAN, &after);
        is_replaced =
            status == NLTSP_BAD_FILE && held >= 0 && now >= 0 && before.st_ino != after.st_ino;
        if (held >= 0) close(held);
        if (now >= 0) close(now);
    }
    close(folder.descriptor);
    return status;
}

const nltsp_description *nltsp_describe(const nltsp_model *model) {
    return model ? &model->about : NULL;
}

void nltsp_close(nltsp_model *model) {
    if (!model) return;
    for (int at = 0; at < 2; at++)
        close_engine(&model->engines[at]), pthread_mutex_destroy(&model->engines[at].lock);
    for (size_t at = 0; model->weights && at < model->about.weight_count; at++)
        free(model->weights[at]);
    pthread_rwlock_destroy(&model->lock);
    free(model->weights), free(model->ports), free(model->plan), free(model);
}

/* Checking the caller's tensors. */

static nltsp_status check_count(const char *role, const nltsp_tensor *tensors, size_t given,
                                size_t count) {
    if (given != count)
        return fail(NLTSP_BAD_CALL, "the model has %zu %s, not %zu. See nltsp_describe.", count,
                    role, given);
    return tensors || !count
               ? NLTSP_OK
               : fail(NLTSP_BAD_CALL, "the %s are a null pointer. Give an array of them.", role);
}

static nltsp_status misshapen(const nltsp_port *port) {
    return fail(NLTSP_BAD_SHAPE,
                "%.400s must have the shape %.400s. Reshape it, or tune for what you have.",
                port->name, port->shape_text);
}

static nltsp_status check_kind(const nltsp_port *port, const nltsp_tensor *tensor) {
    if (tensor->type != port->type)
        return fail(NLTSP_BAD_CALL, "%.400s has the nltsp_type %d, and must have %d. Convert it.",
                    port->name, (int)tensor->type, (int)port->type);
    if (tensor->rank != port->rank) return misshapen(port);
    for (int axis = 0; axis < port->rank; axis++)
        if (port->shape[axis] >= 0 && tensor->shape[axis] != port->shape[axis])
            return misshapen(port);
    return NLTSP_OK;
}

static nltsp_status check_data(const nltsp_port *port, const nltsp_tensor *tensor, size_t bytes) {
    size_t room = tensor->data ? tensor->bytes : 0;
    if (room < bytes)
        return fail(NLTSP_BAD_CALL, "%.400s takes %zu bytes, and its data has %zu. Give it more.",
                    port->name, bytes, room);
    if ((uintptr_t)tensor->data % port->element_bytes)
        return fail(NLTSP_BAD_CALL, "the data of %.400s is not aligned to its elements. Copy it.",
                    port->name);
    return NLTSP_OK;
}

static nltsp_status check_call(const nltsp_model *model, const nltsp_tensor *inputs,
                               size_t input_count, const nltsp_tensor *outputs,
                               size_t output_count) {
    if (!model)
        return fail(NLTSP_BAD_CALL, "the model is a null pointer. Get one from nltsp_open.");
    TRY(check_count("inputs", inputs, input_count, model->about.input_count));
    TRY(check_count("outputs", outputs, output_count, model->about.output_count));
    for (size_t at = 0; at < input_count; at++)
        TRY(check_kind(&model->about.inputs[at], &inputs[at]));
    return NLTSP_OK;
}

static bool overlap(const void *first, size_t first_bytes, const void *second,
                    size_t second_bytes) {
    uintptr_t a = (uintptr_t)first, b = (uintptr_t)second;
    return first_bytes && second_bytes && a < b + second_bytes && b < a + first_bytes;
}

/* Preparing and running. */

static void place_weights(const nltsp_model *model, Workspace *own) {
    memcpy(own->slots + model->about.input_count, model->weights,
           model->about.weight_count * sizeof(char *));
}

static nltsp_status pack(nltsp_model *model, const nltsp_tensor *weights) {
    model->is_prepared = false;
    for (size_t at = 0; at < model->about.weight_count; at++)
        memcpy(model->weights[at], weights[at].data, fixed_bytes(&model->about.weights[at]));
    for (Engine *engine = model->engines; engine < model->engines + model->engine_count; engine++) {
        Workspace *own;
        TRY(take_workspace(engine, &own));
        place_weights(model, own);
        engine->size(engine->setup.words, engine->setup.kernels, own->values, own->table);
        engine->steps(own->table, own->slots, NULL);
        return_workspace(engine, own);
    }
    model->is_prepared = true;
    return NLTSP_OK;
}

nltsp_status nltsp_prepare(nltsp_model *model, const nltsp_tensor *weights, size_t weight_count) {
    if (!model)
        return fail(NLTSP_BAD_CALL, "the model is a null pointer. Get one from nltsp_open.");
    TRY(check_count("weights", weights, weight_count, model->about.weight_count));
    for (size_t at = 0; at < weight_count; at++) {
        const nltsp_port *port = &model->about.weights[at];
        TRY(check_kind(port, &weights[at]));
        TRY(check_data(port, &weights[at], fixed_bytes(port)));
    }
    pthread_rwlock_wrlock(&model->lock);
    nltsp_status status = pack(model, weights);
    pthread_rwlock_unlock(&model->lock);
    return status;
}

/* Sets the type and the shape of the next output, and gives its count of bytes. */
static size_t take_output(Words *places, const Workspace *own, const nltsp_port *port,
                          nltsp_tensor *tensor) {
    tensor->type = port->type, tensor->rank = port->rank;
    for (int axis = 0; axis < port->rank; axis++) tensor->shape[axis] = own->values[take(places)];
    return own->values[take(places)];
}

nltsp_status nltsp_size_outputs(nltsp_model *model, const nltsp_tensor *inputs, size_t input_count,
                                nltsp_tensor *outputs, size_t output_count) {
    Workspace *own;
    TRY(check_call(model, inputs, input_count, outputs, output_count));
    TRY(take_workspace(model->engines, &own));
    nltsp_status status = find_sizes(model->engines, own, inputs, input_count);
    Words places = model->engines->outputs;
    for (size_t at = 0; status == NLTSP_OK && at < output_count; at++)
        outputs[at].bytes = take_output(&places, own, &model->about.outputs[at], &outputs[at]);
    return_workspace(model->engines, own);
    return status;
}

static nltsp_status run_in(const nltsp_model *model, Engine *engine, Workspace *own,
                           const nltsp_tensor *inputs, nltsp_tensor *outputs) {
    const nltsp_description *about = &model->about;
    size_t first_output = about->input_count + about->weight_count,
           bytes[first_output + about->output_count];
    TRY(find_sizes(engine, own, inputs, about->input_count));
    for (size_t at = 0; at < about->input_count; at++) {
        TRY(check_data(&about->inputs[at], &inputs[at],
                       bytes[at] = own->values[engine->inputs.next[at]]));
        own->slots[at] = inputs[at].data;
    }
    place_weights(model, own);
    Words places = engine->outputs;
    for (size_t at = 0, slot = first_output; at < about->output_count; at++, slot++) {
        const nltsp_port *port = &about->outputs[at];
        TRY(check_data(port, &outputs[at],
                       bytes[slot] = take_output(&places, own, port, &outputs[at])));
        own->slots[slot] = outputs[at].data;
        for (size_t other = 0; other < slot; other++) {
            bool is_weight = other >= about->input_count && other < first_output;
            bool is_past = (int)other == port->past && own->slots[other] == own->slots[slot];
            if (!is_weight && !is_past &&
                overlap(own->slots[slot], bytes[slot], own->slots[other], bytes[other]))
                return fail(NLTSP_BAD_CALL,
                            "%.400s overlaps %.400s. Give each output memory of its own.",
                            port->name, model->ports[other].name);
        }
    }
    for (size_t at = 0; at < about->output_count; at++) {
        int past = about->outputs[at].past;
        if (past >= 0 && bytes[past] && inputs[past].data != outputs[at].data)
            memcpy(outputs[at].data, inputs[past].data, bytes[past]);
    }
    return make_calls(engine, own);
}

static nltsp_status run_engines(nltsp_model *model, const nltsp_tensor *inputs,
                                nltsp_tensor *outputs) {
    if (!model->is_prepared)
        return fail(NLTSP_BAD_CALL, "the kernel has no weights yet. Call nltsp_prepare first.");
    for (Engine *engine = model->engines;; engine++) {
        Workspace *own;
        TRY(take_workspace(engine, &own));
        nltsp_status status = run_in(model, engine, own, inputs, outputs);
        bool is_done = status != NLTSP_OK || !needs_plain_sums(engine, own);
        return_workspace(engine, own);
        if (is_done) return status;
    }
}

nltsp_status nltsp_run(nltsp_model *model, const nltsp_tensor *inputs, size_t input_count,
                       nltsp_tensor *outputs, size_t output_count) {
    TRY(check_call(model, inputs, input_count, outputs, output_count));
    pthread_rwlock_rdlock(&model->lock);
    nltsp_status status = run_engines(model, inputs, outputs);
    pthread_rwlock_unlock(&model->lock);
    return status;
}
