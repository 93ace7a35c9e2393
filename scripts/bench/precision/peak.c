/* The rate of one dot-product instruction on one core. BODY is its assembly, for register \n. */
#include <stdio.h>
#include <time.h>

#define ROUNDS 20000000L
#define SUMS 12

int main(void) {
    double least = 1e9;
    for (int turn = 0; turn < 7; turn++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (long round = 0; round < ROUNDS; round++)
            __asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" BODY "\n.endr" ::);
        clock_gettime(CLOCK_MONOTONIC, &end);
        double seconds = end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec);
        least = seconds < least ? seconds : least;
    }
    printf("%g\n", SUMS * ROUNDS / least);
}
