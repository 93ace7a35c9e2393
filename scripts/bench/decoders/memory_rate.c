/* Prints how many bytes a second one core reads from memory, by the best count of streams. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 256 << 20, LINE = 64, PASSES = 8 };

static double now_s(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(void) {
    char *data = aligned_alloc(2 << 20, BYTES);
    madvise(data, BYTES, MADV_HUGEPAGE);
    memset(data, 1, BYTES);
    double best = 0;
    for (long streams = 1; streams <= 8; streams *= 2) {
        double start_s = now_s();
        for (int pass = 0; pass < PASSES; pass++)
            for (long at = 0; at < BYTES / streams; at += LINE)
                for (char *line = data + at; line < data + BYTES; line += BYTES / streams)
                    (void)*(volatile uint64_t *)line;
        double rate = (double)BYTES * PASSES / (now_s() - start_s);
        best = rate > best ? rate : best;
    }
    printf("%g\n", best);
}
