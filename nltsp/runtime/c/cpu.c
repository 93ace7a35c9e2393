/* What this CPU can do. */

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

/* The words in which a CPU and its system list features, as in features.py. */
enum {
    CPUID_1_C,
    CPUID_7_B,
    CPUID_7_C,
    CPUID_7_1_A,
    CPUID_EXTENDED_C,
    XCR_0,
    CAPS,
    CAPS_2,
    CPU_WORDS
};

static void read_features(uint64_t words[CPU_WORDS]) {
    memset(words, 0, CPU_WORDS * sizeof *words);
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (__get_cpuid(1, &a, &b, &c, &d)) words[CPUID_1_C] = c;
    if (__get_cpuid(0x80000001, &a, &b, &c, &d)) words[CPUID_EXTENDED_C] = c;
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
        words[CPUID_7_B] = b, words[CPUID_7_C] = c;
        if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d)) words[CPUID_7_1_A] = a;
    }
    if (words[CPUID_1_C] & bit_OSXSAVE) {
        /* Unless it is volatile, GCC runs it before the test, on a CPU that lacks it. */
        __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
        words[XCR_0] = a;
    }
#else
    words[CAPS] = getauxval(AT_HWCAP), words[CAPS_2] = getauxval(AT_HWCAP2);
#endif
}

/* The number of CPUs that this thread's affinity and its container's quota allow. */
static int available_cpus(void) {
    cpu_set_t cpus;
    long count =
        sched_getaffinity(0, sizeof cpus, &cpus) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&cpus);
    long quota, period;
    FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (limit && fscanf(limit, "%ld %ld", &quota, &period) == 2 && quota < count * period)
        count = (quota + period - 1) / period;
    if (limit) fclose(limit);
    return count;
}
