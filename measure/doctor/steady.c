/* The same work at every call: multiply-adds over 128 KiB on each of the kernels' threads. */
#pragma GCC optimize("O3")
#include "runtime.h"

enum { LENGTH = 1 << 15, PASSES = 16 };

static int run_span(int span, Group *group, void *closure) {
    int all = PASSES * nltsp_threads;
    int passes = span % (2 * WHOLE) * all / WHOLE - span / (2 * WHOLE) * all / WHOLE;
    float values[LENGTH] = {0};
    for (int pass = 0; pass < passes; pass++) {
        for (int at = 0; at < LENGTH; at++) values[at] = 0.5f * values[at] + 1;
        __asm__ volatile("" : : "r"(values) : "memory");
    }
    return 0;
}

int nltsp_steady(void) { return __TVMBackendParallelLaunch(run_span, 0, 0); }
