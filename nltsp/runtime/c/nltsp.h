/* This file is written by nltsp. It is the C interface to a kernel or a network that was tuned for
 * the CPU. Compile nltsp.c with your program, as the first lines of example.c show.
 *
 * Every function may be called from several threads at once, also on one model, except that nothing
 * may use a model during or after nltsp_close. None of them prints, or ends the program. */
#ifndef NLTSP_H
#define NLTSP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* After any status but NLTSP_OK, nltsp_message says what went wrong and what to do. */
typedef enum {
    NLTSP_OK,
    NLTSP_BAD_CALL,   /* a null pointer, a wrong count or type, or too little room for an output */
    NLTSP_BAD_SHAPE,  /* shapes that the model does not take */
    NLTSP_BAD_VALUE,  /* an index out of range, or an integer divisor of zero */
    NLTSP_BAD_FILE,   /* a file is missing or damaged, or is from a later release */
    NLTSP_WRONG_CPU,  /* this CPU lacks instructions that the kernels need */
    NLTSP_NO_MEMORY
} nltsp_status;

/* A bool is one byte, which is 0 or 1. */
typedef enum {
    NLTSP_FLOAT32 = 1, NLTSP_FLOAT64, NLTSP_FLOAT16, NLTSP_BFLOAT16,
    NLTSP_INT8, NLTSP_INT16, NLTSP_INT32, NLTSP_INT64,
    NLTSP_UINT8, NLTSP_UINT16, NLTSP_UINT32, NLTSP_UINT64,
    NLTSP_BOOL
} nltsp_type;

enum { NLTSP_MAX_RANK = 64 };

/* A dense array of yours, in row-major order. There is room for `bytes` at `data`, which is aligned
 * to its elements. Alignment to 64 bytes is fastest. */
typedef struct {
    nltsp_type type;
    int rank;
    int64_t shape[NLTSP_MAX_RANK];
    void *data;
    size_t bytes;
} nltsp_tensor;

/* An input, a weight or an output of a model. */
typedef struct {
    const char *name;
    nltsp_type type;
    size_t element_bytes;
    int rank;
    /* An extent that varies from call to call is -1. `shape_text` names it: "[batch, 1000]". */
    const int64_t *shape;
    const char *shape_text;
    /* One shape that it can have. The examples of all the inputs fit together. */
    const int64_t *example;
    /* For an output that is a decoder's cache, the position of the input that it extends, or else -1.
     * Both have their tokens on the first axis. If both have the same `data`, nothing is copied. */
    int past;
} nltsp_port;

typedef struct {
    /* The kernels that were chosen for this CPU, such as "cpu:avx2". */
    const char *target;
    int threads;
    size_t input_count, weight_count, output_count;
    /* Only an operator has `weights`, which nltsp_prepare takes. A network brings its own. */
    const nltsp_port *inputs, *weights, *outputs;
} nltsp_description;

typedef struct {
    /* The most threads of a call. With 0 it is as many as were tuned for, if there are so many CPUs. */
    int threads;
    /* Not 0 promises that a convolution's weights come from training. It may then sum by Winograd's
     * faster algorithm, whose rounding harms filters that are made by hand, such as Sobel's. */
    int has_trained_weights;
} nltsp_options;

typedef struct nltsp_model nltsp_model;

/* Opens the folder of a run. `options` may be NULL. A folder holds code, so open only those that you
 * trust. A network's weights are mapped, so all processes that open it share one copy. */
nltsp_status nltsp_open(const char *folder, const nltsp_options *options, nltsp_model **model);

/* What the model takes and gives. It lasts until nltsp_close. */
const nltsp_description *nltsp_describe(const nltsp_model *model);

/* Copies and packs an operator's weights, for all later runs. */
nltsp_status nltsp_prepare(nltsp_model *model, const nltsp_tensor *weights, size_t weight_count);

/* Sets the `type`, `rank`, `shape` and `bytes` that each output has for inputs of these shapes. It
 * looks at no `data`. */
nltsp_status nltsp_size_outputs(nltsp_model *model, const nltsp_tensor *inputs, size_t input_count,
                                nltsp_tensor *outputs, size_t output_count);

/* Runs the model. You give each output its `data` and `bytes`, and this sets the rest. An output must
 * overlap no other tensor, except that a cache may start where its past does. Inputs are only read. */
nltsp_status nltsp_run(nltsp_model *model, const nltsp_tensor *inputs, size_t input_count,
                       nltsp_tensor *outputs, size_t output_count);

/* Frees the model, which may be NULL. */
void nltsp_close(nltsp_model *model);

/* The cause of this thread's last failure, and its remedy. */
const char *nltsp_message(void);

#ifdef __cplusplus
}
#endif
#endif
