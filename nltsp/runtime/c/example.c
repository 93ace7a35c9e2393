/* Build and run this in its folder:
 *
 *     cc -O2 example.c nltsp.c -o example -pthread -ldl
 *     ./example .
 *
 * It runs the model on made-up numbers, and prints the start of each output. It was written by
 * nltsp, and is yours to change: a later run does not replace it. */
#include <stdio.h>
#include <stdlib.h>

#include "nltsp.h"

static void check(nltsp_status status) {
    if (status == NLTSP_OK) return;
    fprintf(stderr, "error: %s\n", nltsp_message());
    exit(1);
}

static void *zeros(size_t bytes) {
    void *data = calloc(bytes + 1, 1);
    if (!data) fputs("error: out of memory\n", stderr), exit(1);
    return data;
}

/* A tensor for each port. Floats run from -0.5 to 0.5, and integers are 1, which most uses take. */
static nltsp_tensor *made_up(const char *role, const nltsp_port *ports, size_t count) {
    nltsp_tensor *tensors = (nltsp_tensor *)zeros(count * sizeof *tensors);
    for (size_t at = 0; at < count; at++) {
        const nltsp_port *port = &ports[at];
        nltsp_tensor *tensor = &tensors[at];
        size_t size = 1;
        printf("%s %s %s\n", role, port->name, port->shape_text);
        tensor->type = port->type, tensor->rank = port->rank;
        for (int axis = 0; axis < port->rank; axis++)
            size *= tensor->shape[axis] = port->example[axis];
        tensor->data = zeros(tensor->bytes = size * port->element_bytes);
        for (size_t i = 0; i < size; i++) {
            if (port->type == NLTSP_FLOAT32) ((float *)tensor->data)[i] = (i % 17) / 16.0f - 0.5f;
            else if (port->type >= NLTSP_INT8) ((char *)tensor->data)[i * port->element_bytes] = 1;
        }
    }
    return tensors;
}

static void show(const nltsp_port *port, const nltsp_tensor *tensor) {
    printf("output %s [", port->name);
    for (int axis = 0; axis < tensor->rank; axis++)
        printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    printf("]:");
    for (size_t i = 0; i < 5 && i < tensor->bytes / port->element_bytes; i++) {
        if (tensor->type == NLTSP_FLOAT32) printf(" %g", ((float *)tensor->data)[i]);
        if (tensor->type == NLTSP_INT32) printf(" %ld", (long)((int32_t *)tensor->data)[i]);
        if (tensor->type == NLTSP_INT64) printf(" %lld", (long long)((int64_t *)tensor->data)[i]);
    }
    printf("\n");
}

static void release(nltsp_tensor *tensors, size_t count) {
    for (size_t at = 0; at < count; at++) free(tensors[at].data);
    free(tensors);
}

int main(int argc, char **argv) {
    nltsp_model *model;
    check(nltsp_open(argc > 1 ? argv[1] : ".", NULL, &model));
    const nltsp_description *about = nltsp_describe(model);
    printf("kernels for %s, threads: %d\n", about->target, about->threads);

    /* An operator takes its weights once. A network has none to take. */
    nltsp_tensor *weights = made_up("weight", about->weights, about->weight_count);
    check(nltsp_prepare(model, weights, about->weight_count));
    release(weights, about->weight_count);

    nltsp_tensor *inputs = made_up("input", about->inputs, about->input_count);
    nltsp_tensor *outputs = (nltsp_tensor *)zeros(about->output_count * sizeof *outputs);
    check(nltsp_size_outputs(model, inputs, about->input_count, outputs, about->output_count));
    for (size_t at = 0; at < about->output_count; at++) outputs[at].data = zeros(outputs[at].bytes);

    check(nltsp_run(model, inputs, about->input_count, outputs, about->output_count));
    for (size_t at = 0; at < about->output_count; at++) show(&about->outputs[at], &outputs[at]);

    release(inputs, about->input_count);
    release(outputs, about->output_count);
    nltsp_close(model);
    return 0;
}
