/* The last part of runtime.c, which makes a plan's calls in the order of a table. */

#ifdef MADV_POPULATE_READ
/* Page the code in at load time, so that a call needs no more memory than its plan says. */
extern char __ehdr_start[], _etext[];
__attribute__((constructor)) static void page_in(void) {
    madvise(__ehdr_start, _etext - __ehdr_start, MADV_POPULATE_READ);
}
#endif

#define FOUR(each, at) each(at), each(at + 1), each(at + 2), each(at + 3)
#define EIGHT(each, at) FOUR(each, at), FOUR(each, at + 4)
#define SIXTEEN(each, at) EIGHT(each, at), EIGHT(each, at + 8)
#define ALL(each) SIXTEEN(each, 0), SIXTEEN(each, 16), SIXTEEN(each, 32), SIXTEEN(each, 48)
#define TYPE(at) void *
#define VALUE(at) arguments[at]

/* The caller pops the arguments, so surplus arguments do no harm. */
void nltsp_spread(void *function, intptr_t count, void **arguments) {
    if (count <= 8) ((int (*)(EIGHT(TYPE, 0)))function)(EIGHT(VALUE, 0));
    else ((int (*)(ALL(TYPE)))function)(ALL(VALUE));
}

static void walk(void **given) {
    const intptr_t *table = given[0];
    char **arrays = given[1];
    double *ends_us = given[2];
    bool spreads = given[3];
    if (ends_us) *ends_us++ = read_ns(CLOCK_MONOTONIC) / 1e3;
    while (*table) {
        void *kernel = (void *)*table++;
        intptr_t count = *table++;
        void *arguments[count + MAX_SPREAD];
        for (intptr_t at = 0; at < count; at++, table += 2) arguments[at] = arrays[table[0]] + table[1];
        if (spreads) nltsp_spread(kernel, count, arguments);
        else ((Body *)kernel)(arguments);
        if (ends_us) *ends_us++ = read_ns(CLOCK_MONOTONIC) / 1e3;
    }
}

/* Makes the calls in `table`. A call is a kernel's address, the count of its arguments, and for each
 * argument an index into `arrays` and an offset. A zero ends the table. Unless `ends_us` is NULL, it
 * gets the time of the start and of each call's end. */
void nltsp_steps(intptr_t *table, char **arrays, double *ends_us) {
    nltsp_enter(walk, (void *[]){table, arrays, ends_us, NULL});
}

/* As `nltsp_steps`, for kernels that take their arguments one by one, as the stages of a trial do. */
void nltsp_stages(intptr_t *table, char **arrays, double *ends_us) {
    nltsp_enter(walk, (void *[]){table, arrays, ends_us, (void *)true});
}
