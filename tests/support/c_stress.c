/* Threads share a model, and open their own meanwhile. They call at many shapes, most of them wrong.
 * It prints how many calls worked and how many were refused, and fails if two results differ. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nltsp.h"

enum { THREADS = 3, CASES = 60, MOST_TENSORS = 256, MOST_BYTES = 1 << 26 };

static const char *folder;
static nltsp_model *shared;
static unsigned long expected[CASES];
static atomic_int worked, refused, turn;

/* Case 0 has the examples' shapes. The others change one extent wherever it occurs, or once. */
static void fill(const nltsp_port *ports, size_t count, int number, nltsp_tensor *tensors) {
    static const int64_t odd[] = {1, 2, 7, 33, 0, -1, 5, INT64_MAX, 1LL << 40, INT64_MIN};
    unsigned seed = number;
    const nltsp_port *first = &ports[rand_r(&seed) % count];
    int64_t old = first->rank ? first->example[rand_r(&seed) % first->rank] : 0;
    for (size_t at = 0; at < count; at++) {
        nltsp_tensor *tensor = &tensors[at];
        double size = 1;
        tensor->type = ports[at].type, tensor->rank = ports[at].rank;
        for (int axis = 0; axis < tensor->rank; axis++) {
            int changes = number && ports[at].example[axis] == old && (number % 7 || !at);
            tensor->shape[axis] = changes ? odd[number % 10] : ports[at].example[axis];
            size *= tensor->shape[axis];
        }
        size = size < 0 || size > MOST_BYTES ? 1 : size;
        tensor->data = calloc(tensor->bytes = size * ports[at].element_bytes, 1);
        for (size_t i = 0; tensor->type == NLTSP_FLOAT32 && i < size; i++)
            ((float *)tensor->data)[i] = (i % 13) / 12.0f - 0.5f;
        for (size_t i = 0; tensor->type == NLTSP_INT64 && i < size; i++)
            ((int64_t *)tensor->data)[i] = number % 11 == 10 ? 1 << 30 : 1;
    }
    if (number % 13 == 12) tensors[0].rank += number % 2 ? 1000 : -1;
}

static void release(nltsp_tensor *tensors, size_t count) {
    for (size_t at = 0; at < count; at++) free(tensors[at].data);
    free(tensors);
}

static nltsp_model *opened(void) {
    nltsp_model *model;
    if (nltsp_open(folder, NULL, &model)) puts(nltsp_message()), exit(1);
    const nltsp_description *about = nltsp_describe(model);
    nltsp_tensor *weights = calloc(MOST_TENSORS, sizeof *weights);
    if (about->weight_count) fill(about->weights, about->weight_count, 0, weights);
    if (nltsp_prepare(model, weights, about->weight_count)) puts(nltsp_message()), exit(1);
    release(weights, about->weight_count);
    return model;
}

/* A hash of the results, or the status of a call that is refused. */
static unsigned long run(nltsp_model *model, int number) {
    const nltsp_description *about = nltsp_describe(model);
    size_t ins = about->input_count, outs = about->output_count;
    nltsp_tensor *inputs = calloc(ins, sizeof *inputs), *outputs = calloc(outs, sizeof *outputs);
    fill(about->inputs, ins, number, inputs);
    nltsp_size_outputs(model, inputs, ins, outputs, outs);
    for (size_t at = 0; at < outs; at++) {
        outputs[at].bytes = outputs[at].bytes > MOST_BYTES ? 1 : outputs[at].bytes;
        outputs[at].data = malloc(outputs[at].bytes);
    }
    unsigned long hash = nltsp_run(model, inputs, ins, outputs, outs);
    if (hash && !strchr(nltsp_message(), '.')) exit(2);
    hash ? refused++ : worked++;
    for (size_t at = 0, is_right = !hash; is_right && at < outs; at++)
        for (size_t i = 0; i < outputs[at].bytes; i++)
            hash = hash * 31 + ((unsigned char *)outputs[at].data)[i];
    release(inputs, ins), release(outputs, outs);
    return hash;
}

/* The threads open and close by turns, so that each library gets the addresses of the one before.
 * The turns are relaxed, which gives a sanitizer no order of their own. */
static void take_turn(long own) {
    while (atomic_load_explicit(&turn, memory_order_relaxed) != own) sched_yield();
    nltsp_model *model;
    if (nltsp_open(folder, NULL, &model)) exit(4);
    nltsp_close(model);
    atomic_store_explicit(&turn, own + 1, memory_order_relaxed);
    while (atomic_load_explicit(&turn, memory_order_relaxed) != THREADS) sched_yield();
}

static void *work(void *start) {
    take_turn((long)start);
    nltsp_model *own = opened();
    for (int step = 0; step < CASES; step++) {
        int number = (step + (long)start * 7) % CASES;
        if (run(step % 3 ? shared : own, number) != expected[number]) exit(3);
        if (step % 20 == 19) nltsp_close(own), own = opened();
    }
    nltsp_close(own);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[THREADS];
    folder = argv[argc - 1], shared = opened();
    for (int number = 0; number < CASES; number++) expected[number] = run(shared, number);
    for (long at = 0; at < THREADS; at++) pthread_create(&threads[at], NULL, work, (void *)at);
    for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
    nltsp_close(shared);
    printf("%d %d\n", worked, refused);
    return 0;
}
