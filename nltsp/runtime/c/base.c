/* This file is written by nltsp. It has the functions of nltsp.h, in C11 for 64-bit Linux. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "nltsp.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Errors and memory. */

/* Returns from the function unless the call succeeds. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        nltsp_status tried = (call);                                                               \
        if (tried != NLTSP_OK) return tried;                                                       \
    } while (0)

static _Thread_local char message[1024];

const char *nltsp_message(void) { return message; }

__attribute__((format(printf, 2, 3))) static nltsp_status fail(nltsp_status status,
                                                               const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

static nltsp_status no_memory(size_t bytes) {
    return fail(NLTSP_NO_MEMORY,
                "%zu bytes of memory cannot be had. Free some, or give smaller inputs.", bytes);
}

/* Allocates memory on a cache line, in huge pages if it is large. Returns NULL on failure. */
static void *allocated(size_t bytes) {
    enum { LINE_BYTES = 64, HUGE_BYTES = 2 << 20 };
    void *data;
    bool is_large = bytes >= 2 * HUGE_BYTES;
    if (posix_memalign(&data, is_large ? HUGE_BYTES : LINE_BYTES, bytes ? bytes : 1)) return NULL;
    if (is_large) madvise(data, bytes, MADV_HUGEPAGE);
    return data;
}
