/* The adapter: runs the parallel loops of a library of format 1 on this runtime instead of OpenMP. */
#include <stdarg.h>
#include <stdint.h>

#include "runtime.h"

typedef struct {
    Loop *loop;
    void *closure;
    int tasks;
} Even;

/* The old loops split themselves into equal tasks, which balance only with one for each thread. */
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

static void call(void **given) { nltsp_spread(given[0], MAX_SPREAD, given + 1); }

int nltsp_call(void *function, intptr_t count, ...) {
    void *arguments[1 + MAX_SPREAD] = {function};
    va_list given;
    va_start(given, count);
    for (int at = 1; at <= count; at++) arguments[at] = va_arg(given, void *);
    va_end(given);
    nltsp_enter(call, arguments);
    return 0;
}
