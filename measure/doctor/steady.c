/* The same work at every call: multiply-adds over 128 KiB on each of the kernels' threads. */
#pragma GCC optimize("O3")

enum { LENGTH = 1 << 15, PASSES = 16 };

extern int nltsp_threads;

void nltsp_steady(void) {
#pragma omp parallel num_threads(nltsp_threads)
    {
        float values[LENGTH] = {0};
        for (int pass = 0; pass < PASSES; pass++) {
            for (int at = 0; at < LENGTH; at++) values[at] = 0.5f * values[at] + 1;
            __asm__ volatile("" : : "r"(values) : "memory");
        }
    }
}
