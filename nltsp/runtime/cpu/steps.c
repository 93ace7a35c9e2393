/* Linked into every network: calls its kernels in the order of a table. */
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>

#include "runtime.h"

#ifdef MADV_POPULATE_READ
/* The code comes into memory with the weights, so that a call needs no more than its plan says. */
extern char __ehdr_start[], _etext[];
__attribute__((constructor)) static void page_in(void) {
    madvise(__ehdr_start, _etext - __ehdr_start, MADV_POPULATE_READ);
}
#endif

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void walk(void **given) {
    const intptr_t *table = given[0];
    char **arrays = given[1];
    double *ends_us = given[2];
    if (ends_us) *ends_us++ = now_us();
    while (*table) {
        Body *kernel = (Body *)*table++;
        intptr_t count = *table++;
        void *arguments[count + 1];
        for (intptr_t at = 0; at < count; at++, table += 2) arguments[at] = arrays[table[0]] + table[1];
        kernel(arguments);
        if (ends_us) *ends_us++ = now_us();
    }
}

/* A step is a kernel, the number of its arguments, and for each an array's number and an offset.
 * A zero ends the table. If there are `ends_us`, they get the start, and each step's end. */
void nltsp_steps(intptr_t *table, char **arrays, double *ends_us) {
    nltsp_enter(walk, (void *[]){table, arrays, ends_us});
}
