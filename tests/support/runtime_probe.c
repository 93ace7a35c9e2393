/* Tries the runtime from C. The first argument names a probe, which prints what it finds. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

typedef struct {
    void (*iteration)(int at, void *data);
    int extent;
    void *data;
} Work;

static int run_span(int span, Group *group, void *closure) {
    Work *work = closure;
    int first = (span / (2 * WHOLE) * work->extent + WHOLE / 2) / WHOLE;
    int end = (span % (2 * WHOLE) * work->extent + WHOLE / 2) / WHOLE;
    for (int at = first; at < end; at++) work->iteration(at, work->data);
    return 0;
}

static void parallel(void (*iteration)(int, void *), int extent, void *data) {
    __TVMBackendParallelLaunch(run_span, &(Work){iteration, extent, data}, 0);
}

static int count_threads(void) {
    DIR *folder = opendir("/proc/self/task");
    int count = -2;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static int cpu_ms(void) { return clock() / (CLOCKS_PER_SEC / 1000); }

/* Chains of loops, each of which reads what other threads wrote in the one before. */

enum { MOST = 100 };

typedef struct {
    int extent, *from, *to;
} Link;

static void add_one(int at, void *data) {
    Link *link = data;
    for (volatile int delay = at % 7 * 100; delay;) delay--;
    link->to[at] += link->from[link->extent - 1 - at] + 1;
}

static atomic_int wrong;

static void chain(void **arguments) {
    int extent = *(int *)arguments[0], values[6][MOST] = {0};
    for (int at = 1; at < 6; at++) parallel(add_one, extent, &(Link){extent, values[at - 1], values[at]});
    for (int at = 0; at < MOST; at++) wrong += values[5][at] != 5 * (at < extent);
}

static void *chains(void *unused) {
    for (int extent = 1; extent <= MOST; extent++) {
        nltsp_enter(chain, (void *[]){&extent});
        if (extent % 25 == 0) usleep(3000); /* The workers fall asleep. */
    }
    return unused;
}

static void each_once(void) {
    for (nltsp_threads = 0; nltsp_threads < 8; nltsp_threads++) chains(NULL);
    pthread_t callers[4];
    for (int at = 0; at < 4; at++) pthread_create(&callers[at], NULL, chains, NULL);
    for (int at = 0; at < 4; at++) pthread_join(callers[at], NULL);
    printf("%d\n", wrong);
}

/* Loops of two iterations, which meet so that the worker has one of them. */

static pthread_t caller, worker;
static pthread_barrier_t meeting;

static void meet(int at, void *then) {
    pthread_barrier_wait(&meeting);
    if (pthread_equal(pthread_self(), caller)) return;
    worker = pthread_self();
    if (then) ((void (*)(void))then)();
}

static void on_the_worker(void (*then)(void)) {
    nltsp_threads = 2, caller = pthread_self();
    pthread_barrier_init(&meeting, NULL, 2);
    parallel(meet, 2, then);
}

static atomic_int frozen;

static void freeze(int signal) {
    for (frozen = 1;;) pause();
}

static void absent_worker(void) {
    on_the_worker(NULL);
    signal(SIGPROF, freeze);
    pthread_kill(worker, SIGPROF);
    while (!frozen) usleep(100);
    chains(NULL);
    printf("%d\n", wrong);
}

static void rest(void) { usleep(20000); }

static void waiting(void) {
    int before_ms = cpu_ms();
    for (int turn = 0; turn < 10; turn++) on_the_worker(rest), rest();
    printf("%d\n", cpu_ms() - before_ms);
}

static void print_rounding(void) {
    volatile float one = 1;
    printf("%d\n", one + 1e-20f > one);
}

static void rounding(void) {
    on_the_worker(print_rounding);
    fesetround(FE_UPWARD);
    on_the_worker(print_rounding);
}

static void print_cpus(void) {
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    printf("%d\n", CPU_COUNT(&cpus));
}

static void *confined(void *unused) {
    cpu_set_t cpus = {0};
    CPU_SET(sched_getcpu(), &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
    on_the_worker(print_cpus);
    return unused;
}

static void affinity(void) {
    pthread_t other;
    pthread_create(&other, NULL, confined, NULL);
    pthread_join(other, NULL);
    on_the_worker(print_cpus);
    print_cpus();
}

static void pinned(void) {
    on_the_worker(print_cpus);
    print_cpus();
}

static void use_stack(void) {
    volatile char bytes[2 << 20];
    for (int at = sizeof bytes - 1; at >= 0; at -= 1024) bytes[at] = 1;
    printf("%d\n", bytes[1023]);
}

static void deep(void **unused) { use_stack(), on_the_worker(use_stack); }

static void *enter_deep(void *unused) {
    nltsp_threads = 2;
    nltsp_enter(deep, NULL);
    return unused;
}

static void small_stack(void) {
    pthread_t small;
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, PTHREAD_STACK_MIN);
    pthread_setattr_default_np(&settings);
    pthread_create(&small, NULL, enter_deep, NULL);
    pthread_join(small, NULL);
}

static void *chains_for_ever(void *unused) {
    for (;;) chains(unused);
}

static void forks(void) {
    pthread_t busy;
    nltsp_threads = 3;
    pthread_create(&busy, NULL, chains_for_ever, NULL);
    for (int extent = 1, status; extent <= 30; extent++) {
        nltsp_enter(chain, (void *[]){&extent});
        if (!fork()) {
            alarm(60);
            nltsp_enter(chain, (void *[]){&extent});
            _exit(wrong || count_threads() != 3);
        }
        wait(&status);
        wrong += status != 0;
    }
    printf("%d\n", wrong);
}

static int borrowings;

static void stalled_openmp(void (*run)(void *), void *argument, unsigned threads, unsigned flags) {
    borrowings++;
    run(argument);
    usleep(200000);
}

static int first_thread(void) { return 0; }

static void stalls(void) {
    extern void *nltsp_openmp;
    nltsp_threads = 2, nltsp_openmp = (void *[]){stalled_openmp, first_thread};
    nltsp_enter(chain, (void *[]){&(int){MOST}});
    printf("%d %d\n", wrong, borrowings);
}

static void no_room(void) {
    nltsp_threads = 1;
    chains(NULL);
    setrlimit(RLIMIT_AS, &(struct rlimit){0, RLIM_INFINITY});
    nltsp_threads = 3;
    chains(NULL);
    setrlimit(RLIMIT_AS, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
    printf("%d %d\n", wrong, count_threads());
}

int main(int count, char **words) {
    alarm(120);
#define PROBE(name) \
    if (!strcmp(words[1], #name)) name()
    PROBE(each_once);
    PROBE(absent_worker);
    PROBE(waiting);
    PROBE(rounding);
    PROBE(affinity);
    PROBE(pinned);
    PROBE(small_stack);
    PROBE(forks);
    PROBE(stalls);
    PROBE(no_room);
}
