/* Tells whether any byte of some arrays has changed, at about the speed at which memory is read.
 *
 * Each pair of rows has two NH sums (Black and others, "UMAC", 1999) under random keys. Whatever
 * the change is, one sum misses it with a chance of at most 2^-32, and both with 2^-64. */
#include <stdint.h>
#include <string.h>

#include "runtime.h"

/* A row is a page. A core prefetches within each page, so it reads several twice as fast as one. */
enum { ROWS = 8, ROW_WORDS = 1024, BLOCK_BYTES = ROWS * ROW_WORDS * 4 };
enum { LINE_BYTES = 64, FEW_BLOCKS = 16 };

typedef uint32_t __attribute__((aligned(1), may_alias)) Word;

/* Array N has `sizes[N]` bytes, in the blocks from `firsts[N]` to `firsts[N + 1]`. */
typedef struct {
    int64_t count;
    const int64_t *sizes, *firsts;
    const uint32_t *keys;
    uint64_t *sums;
} Table;

typedef struct {
    const Table *table;
    const char *const *arrays;
    int records;
    int changed;
} Job;

/* `words` holds the rows one after another, each of `count` words. */
static inline void add_up(const Word *words, int count, const uint32_t *keys, uint64_t *sums) {
    uint64_t own[ROWS] = {0};
    for (int at = 0; at < count; at++) {
#pragma GCC unroll 8
        for (int sum = 0; sum < ROWS; sum++) {
            const Word *pair = words + sum / 2 * 2 * count + at;
            const uint32_t *key = keys + sum % 2 * 2 * ROW_WORDS + at;
            own[sum] += (uint64_t)(pair[0] + key[0]) * (pair[count] + key[ROW_WORDS]);
        }
    }
    memcpy(sums, own, sizeof own);
}

static void digest(const char *start, int64_t bytes_left, const uint32_t *keys, uint64_t *sums) {
    if (bytes_left >= BLOCK_BYTES) {
        add_up((const Word *)start, ROW_WORDS, keys, sums);
        return;
    }
    char padded[BLOCK_BYTES];
    int lines = (bytes_left + ROWS * LINE_BYTES - 1) / (ROWS * LINE_BYTES);
    memcpy(padded, start, bytes_left);
    memset(padded + bytes_left, 0, lines * ROWS * LINE_BYTES - bytes_left);
    add_up((const Word *)padded, lines * LINE_BYTES / 4, keys, sums);
}

static int share(int task, Group *group, void *closure) {
    (void)group;
    Job *job = closure;
    const Table *table = job->table;
    int64_t blocks = table->firsts[table->count], array = 0;
    int64_t end = blocks * (task % (2 * WHOLE)) / WHOLE;
    for (int64_t block = blocks * (task / (2 * WHOLE)) / WHOLE; block < end; block++) {
        while (block >= table->firsts[array + 1]) array++;
        int64_t offset = (block - table->firsts[array]) * BLOCK_BYTES;
        uint64_t now[ROWS], *known = table->sums + ROWS * block;
        digest(job->arrays[array] + offset, table->sizes[array] - offset, table->keys, now);
        if (job->records) {
            memcpy(known, now, sizeof now);
        } else if (memcmp(known, now, sizeof now)) {
            __atomic_store_n(&job->changed, array, __ATOMIC_RELAXED);
            break;
        }
    }
    return 0;
}

/* If it `records`, it writes the sums. If not, it returns an array that has changed, or -1. */
int nltsp_digest(const Table *table, const char *const *arrays, intptr_t records) {
    Job job = {table, arrays, records != 0, -1};
    if (table->firsts[table->count] <= FEW_BLOCKS) share(WHOLE, NULL, &job);
    else __TVMBackendParallelLaunch(share, &job, 0);
    return job.changed;
}
