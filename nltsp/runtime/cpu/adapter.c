/* Stands beside a library of format 1, and runs it on this runtime in the place of OpenMP. */
#include <stdarg.h>
#include <stdint.h>

#include "runtime.h"

enum { MAX_ARGUMENTS = 64 };

typedef struct {
    Loop *loop;
    void *closure;
    int tasks;
} Even;

/* Its loops cut themselves into equal tasks, which come out even only if each thread has one. */
static int run_span(int span, Group *group, void *closure) {
    Even *even = closure;
    int first = (span / (2 * WHOLE) * even->tasks + WHOLE / 2) / WHOLE;
    int end = (span % (2 * WHOLE) * even->tasks + WHOLE / 2) / WHOLE;
    for (int task = first; task < end; task++)
        even->loop(task, &(Group){group->barrier, even->tasks}, even->closure);
    return 0;
}

int nltsp_launch(Loop *loop, void *closure, int unused) {
    int tasks = nltsp_threads < WHOLE ? nltsp_threads : WHOLE;
    return __TVMBackendParallelLaunch(run_span, &(Even){loop, closure, tasks}, unused);
}

/* On Linux the caller clears the stack, so surplus arguments do no harm. */
#define FOUR(a) (a)[0], (a)[1], (a)[2], (a)[3]
#define SIXTEEN(a) FOUR(a), FOUR(a + 4), FOUR(a + 8), FOUR(a + 12)
static void call(void **a) {
    ((int (*)(void *, ...))a[MAX_ARGUMENTS])(SIXTEEN(a), SIXTEEN(a + 16), SIXTEEN(a + 32), SIXTEEN(a + 48));
}

int nltsp_call(void *function, intptr_t count, ...) {
    void *arguments[MAX_ARGUMENTS + 1] = {[MAX_ARGUMENTS] = function};
    va_list given;
    va_start(given, count);
    for (int at = 0; at < count; at++) arguments[at] = va_arg(given, void *);
    va_end(given);
    nltsp_enter(call, arguments);
    return 0;
}
