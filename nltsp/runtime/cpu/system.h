/* What the runtime needs of the processor and of the operating system. */
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

/* glibc renumbered these in 2.32 and 2.34. With their first versions, a library loads on 2.17. */
#ifdef __GLIBC__
#ifdef __x86_64__
#define SINCE(name, version) __asm__(".symver " #name ", " #name "@GLIBC_" version)
#else
#define SINCE(name, version) __asm__(".symver " #name ", " #name "@GLIBC_2.17")
#endif
SINCE(pthread_attr_setstacksize, "2.2.5");
SINCE(pthread_create, "2.2.5");
SINCE(pthread_getcpuclockid, "2.2.5");
SINCE(pthread_getspecific, "2.2.5");
SINCE(pthread_key_create, "2.2.5");
SINCE(pthread_setaffinity_np, "2.3.4");
SINCE(pthread_setspecific, "2.2.5");
SINCE(pthread_sigmask, "2.2.5");
#endif

typedef _Atomic uint32_t Word;

/* Calls `body(arguments)` with the stack pointer at `top`. */
__attribute__((visibility("hidden"))) void on_stack(void **arguments, Body *body, char *top)
    __asm__("nltsp_on_stack");

#define ON_STACK(code) \
    __asm__(".text\n.p2align 4\nnltsp_on_stack:\n.cfi_startproc\n" code "ret\n.cfi_endproc")

/* A float mode says how to round, and whether tiny numbers count as zero. */
#if defined(__x86_64__)
ON_STACK("push %rbp\n mov %rsp, %rbp\n .cfi_def_cfa %rbp, 16\n .cfi_offset %rbp, -16\n"
         "mov %rdx, %rsp\n call *%rsi\n leave\n .cfi_def_cfa %rsp, 8\n");

static void relax(void) { __builtin_ia32_pause(); }
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3f; }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
ON_STACK("stp x29, x30, [sp, #-16]!\n mov x29, sp\n"
         ".cfi_def_cfa x29, 16\n .cfi_offset x29, -16\n .cfi_offset x30, -8\n"
         "mov sp, x2\n blr x1\n mov sp, x29\n ldp x29, x30, [sp], #16\n"
         ".cfi_def_cfa sp, 0\n .cfi_restore x29\n .cfi_restore x30\n");

static void relax(void) { __asm__ volatile("isb"); }
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "Kernels run on x86-64 and on 64-bit Arm."
#endif

/* In a program under ThreadSanitizer, a kernel's memcpy is watched and our atomics are not. So it is
 * told that what follows a `comes_after` waits for what preceded a `comes_before` on that address. */
#ifdef __ELF__
__attribute__((weak)) void __tsan_acquire(void *);
__attribute__((weak)) void __tsan_release(void *);
static void comes_after(void *address) { if (__tsan_acquire) __tsan_acquire(address); }
static void comes_before(void *address) { if (__tsan_release) __tsan_release(address); }
#else
static void comes_after(void *address) {}
static void comes_before(void *address) {}
#endif

static int64_t read_ns(clockid_t clock) {
    struct timespec now;
    return clock_gettime(clock, &now) ? 0 : now.tv_sec * 1000000000 + now.tv_nsec;
}

static int64_t now_us(void) { return read_ns(CLOCK_MONOTONIC) / 1000; }

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>

/* Defines `name` as a pointer to `own`. The loader gives all libraries the first one's copy of it,
 * even under RTLD_LOCAL, and never unloads that library. */
#define ONE_PER_PROCESS(name, own)                                                       \
    __asm__(".pushsection .data\n.p2align 3\n.type " #name ", %gnu_unique_object\n"      \
            ".size " #name ", 8\n" #name ": .quad " #own "\n.popsection")

typedef cpu_set_t Cpus;

static void sleep_while(Word *word, uint32_t value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL);
}

static void wake(Word *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX); }

static clockid_t own_clock(void) {
    clockid_t clock;
    pthread_getcpuclockid(pthread_self(), &clock);
    return clock;
}

/* Gives the calling thread's CPUs, and counts them together with the main thread's. */
static int find_cpus(Cpus *own) {
    Cpus all;
    if (sched_getaffinity(0, sizeof all, own) || sched_getaffinity(getpid(), sizeof all, &all))
        return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_OR(&all, &all, own);
    return CPU_COUNT(&all);
}

/* Confines a thread to `cpus`, or to the one at position `number` unless that is negative. */
static void confine(pthread_t thread, const Cpus *cpus, int number) {
    Cpus chosen = *cpus;
    for (int cpu = 0, seen = 0; number >= 0 && cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, cpus) && seen++ != number) CPU_CLR(cpu, &chosen);
    pthread_setaffinity_np(thread, sizeof chosen, &chosen);
}
#else /* macOS. It has no CPU sets, and no clock for another thread, so every thread seems to run. */
#define ONE_PER_PROCESS(name, own) __attribute__((weak)) const __typeof__(own) *name = &own

typedef int Cpus;

int __ulock_wait(uint32_t operation, void *address, uint64_t value, uint32_t timeout_us);
int __ulock_wake(uint32_t operation, void *address, uint64_t value);

static void sleep_while(Word *word, uint32_t value) { __ulock_wait(1, word, value, 0); }
static void wake(Word *word) { __ulock_wake(1, word, 0); }
static clockid_t own_clock(void) { return CLOCK_MONOTONIC_RAW; }
static int find_cpus(Cpus *own) { return *own = sysconf(_SC_NPROCESSORS_ONLN); }
static void confine(pthread_t thread, const Cpus *cpus, int number) {}
#endif

/* Whether the thread of this clock is on a CPU at this moment. Only then does its clock move. */
static bool is_running(clockid_t clock) {
    int64_t before_ns = read_ns(clock);
    return read_ns(clock) > before_ns;
}

/* Zeroed pages with guard pages below them, or NULL. They take no memory until they are used. */
static char *fenced_pages(size_t size) {
    enum { FENCE_BYTES = 64 << 10 };
    char *map = mmap(NULL, FENCE_BYTES + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (map == MAP_FAILED) return NULL;
    if (mprotect(map + FENCE_BYTES, size, PROT_READ | PROT_WRITE)) {
        munmap(map, FENCE_BYTES + size);
        return NULL;
    }
#ifdef MADV_NOHUGEPAGE
    madvise(map + FENCE_BYTES, size, MADV_NOHUGEPAGE);
#endif
    return map + FENCE_BYTES;
}

/* Starts a thread with signals blocked, so that the program's own threads receive them. */
static bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument, size_t stack) {
    pthread_attr_t settings;
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (int *own = (int[]){SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF, 0}; *own; own++)
        sigdelset(&blocked, *own);
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, stack);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    bool started = !pthread_create(thread, &settings, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&settings);
    return started;
}
