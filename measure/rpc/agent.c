/* Loaded by TVM's RPC server on a board, where it runs kernels in a child process.
 *
 * So a kernel that crashes or hangs does not end the session. The child obeys commands in text, and
 * answers in raw bytes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 64, MAX_ARRAYS = 4096, MAX_FUNCTIONS = 256, HUGE_BYTES = 4 << 20 };

/* The child. */

typedef struct {
    char *map, *start;
    size_t map_bytes, size;
} Array;

typedef struct {
    void (*code)(void **arguments);
    void *arguments[MAX_ARGUMENTS];
} Function;

static Array arrays[MAX_ARRAYS];
static Function functions[MAX_FUNCTIONS];
static size_t array_count, function_count;
static FILE *commands, *answers;

static void require(int holds, const char *complaint) {
    if (holds) return;
    dprintf(STDERR_FILENO, "%s\n", complaint);
    _exit(1);
}

/* The space after a word is read too, so raw bytes may follow it. */
static char *word(char text[256]) {
    if (fscanf(commands, "%255s%*c", text) != 1) _exit(0);
    return text;
}

static size_t number(void) { return strtoull(word((char[256]){0}), NULL, 10); }

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* array SIZE OFFSET: as `fenced` in measure/cpu/memory.py. Arrays are numbered as they come. */
static void add_array(void) {
    size_t size = number(), offset = number(), page = sysconf(_SC_PAGESIZE);
    size_t padded = (size + offset + 63) / 64 * 64 - offset, inside = (padded + page - 1) / page * page;
    char *map = mmap(NULL, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(array_count < MAX_ARRAYS, "too many arrays");
    require(map != MAP_FAILED && !mprotect(map + page, inside, PROT_READ | PROT_WRITE), "out of memory");
    if (size >= HUGE_BYTES) madvise(map + page, inside, MADV_HUGEPAGE);
    arrays[array_count++] = (Array){map, map + page + inside - padded, inside + 2 * page, size};
}

/* input ARRAY, and its bytes: it is read-only from then on. */
static void read_input(void) {
    Array *array = &arrays[number()];
    size_t page = sysconf(_SC_PAGESIZE);
    mprotect(array->map + page, array->map_bytes - 2 * page, PROT_READ | PROT_WRITE);
    require(fread(array->start, 1, array->size, commands) == array->size, "an input is cut short");
    mprotect(array->map + page, array->map_bytes - 2 * page, PROT_READ);
}

/* function LIBRARY NAME THREADS COUNT ARRAY... COUNT SIZE...: functions are numbered as they come. */
static void add_function(void) {
    char text[256];
    require(function_count < MAX_FUNCTIONS, "too many functions");
    Function *function = &functions[function_count++];
    void *library = dlopen(word(text), RTLD_NOW);
    require(library != NULL, dlerror());
    function->code = dlsym(library, word(text));
    int *threads = dlsym(library, "nltsp_threads");
    require(function->code && threads, "it is not a kernel's library");
    *threads = number();
    size_t count = number();
    const char *too_many = "a kernel for a board takes at most 64 arrays and sizes";
    require(count <= MAX_ARGUMENTS, too_many);
    for (size_t at = 0; at < count; at++) function->arguments[at] = arrays[number()].start;
    size_t end = count + number();
    require(end <= MAX_ARGUMENTS, too_many);
    for (size_t at = count; at < end; at++) function->arguments[at] = (void *)number();
}

/* time FUNCTION MICROSECONDS COUNT: as `samples_us` in measure/timing.py, padded with zeros. */
static void take_samples(void) {
    Function *function = &functions[number()];
    double span_us = number();
    size_t count = number();
    double end = now_us() + span_us;
    for (size_t at = 0; at < count; at++) {
        double start = now_us(), elapsed = 0, calls = 0;
        /* Some boards' clocks are slow to read, and tick more slowly than a small kernel runs. */
        for (long burst = 1; !at || start < end; burst += burst * (elapsed < 20)) {
            for (long made = 0; made < burst; made++) function->code(function->arguments);
            calls += burst;
            elapsed = now_us() - start;
            if (elapsed > 0 && elapsed >= span_us / count) break;
        }
        fwrite(&(double){calls ? elapsed / calls : 0}, sizeof(double), 1, answers);
    }
}

/* pin COUNT CPU...: before any kernel is loaded. */
static void pin(void) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (size_t left = number(); left; left--) CPU_SET(number(), &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

static void obey(void) {
    for (char verb[256]; word(verb);) {
        if (!strcmp(verb, "array")) add_array();
        else if (!strcmp(verb, "input")) read_input();
        else if (!strcmp(verb, "function")) add_function();
        else if (!strcmp(verb, "time")) take_samples();
        else if (!strcmp(verb, "pin")) pin();
        else if (!strcmp(verb, "bind")) setenv("NLTSP_PIN_THREADS", "1", 1);
        else if (!strcmp(verb, "fill")) { /* fill ARRAY BYTE */
            Array *array = &arrays[number()];
            memset(array->start, number(), array->size);
        } else if (!strcmp(verb, "output")) { /* output ARRAY */
            Array *array = &arrays[number()];
            fwrite(array->start, 1, array->size, answers);
        } else if (!strcmp(verb, "keep")) { /* keep COUNT: so many arrays, and no function */
            for (size_t kept = number(); array_count > kept; array_count--)
                munmap(arrays[array_count - 1].map, arrays[array_count - 1].map_bytes);
            memset(functions, 0, sizeof functions);
            function_count = 0;
        } else { /* done */
            fputc('.', answers);
            fflush(answers);
        }
    }
}

static void be_child(int channel, const char *folder) {
    /* However the session ends, a kernel that hangs must not keep the board. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int each = 1; each < SIGSYS; each++) signal(each, SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    /* If memory runs out, the kernel is to be killed and not the server. */
    dprintf(open("/proc/self/oom_score_adj", O_WRONLY), "1000");
    if (chdir(folder)) _exit(1);
    dup2(creat("said.txt", 0600), STDERR_FILENO);
    commands = fdopen(channel, "r");
    answers = fdopen(dup(channel), "w");
    obey();
}

/* The session. These functions keep to tvm-ffi's calling convention, and must return 0. */

enum { INTEGER = 1, BYTES = 9 };

typedef struct {
    char *data;
    size_t size;
} Bytes;

typedef struct {
    int32_t type, padding;
    union {
        int64_t integer;
        const char *text;
        Bytes *bytes;
    };
} Any;

#define EXPORTED(name) int __tvm_ffi_##name(void *self, const Any *given, int32_t count, Any *result)

static pid_t child;
static int channel;
static Bytes reply;

static int end_child(void) {
    int status = 0;
    if (child > 0) {
        kill(child, SIGKILL);
        while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
        close(channel);
    }
    child = 0;
    return status;
}

/* shield(): the session goes on in a fork, and this process ends well however that does. After one
 * session that ends badly, as when its client is killed, TVM's Python server takes no more. */
EXPORTED(shield) {
    pid_t session = fork();
    if (session > 0) {
        while (waitpid(session, NULL, 0) < 0 && errno == EINTR) {}
        _exit(0);
    }
    if (!session) prctl(PR_SET_PDEATHSIG, SIGKILL);
    return 0;
}

/* files(pattern): each one's path and text, with a zero after both. The server's own `download`
 * finds those under /proc empty. */
EXPORTED(files) {
    glob_t found = {0};
    free(reply.data);
    FILE *all = open_memstream(&reply.data, &reply.size);
    glob(given[0].text, GLOB_BRACE, NULL, &found);
    for (size_t at = 0; at < found.gl_pathc; at++) {
        FILE *file = fopen(found.gl_pathv[at], "r");
        if (!file) continue;
        fprintf(all, "%s%c", found.gl_pathv[at], 0);
        for (int each; (each = fgetc(file)) != EOF;) fputc(each ? each : '\n', all);
        fputc(0, all);
        fclose(file);
    }
    globfree(&found);
    fclose(all);
    *result = (Any){BYTES, .bytes = &reply};
    return 0;
}

/* start(folder): a new child in place of any other. Gives 0, or an errno. */
EXPORTED(start) {
    int ends[2];
    end_child();
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || (child = fork()) < 0) {
        *result = (Any){INTEGER, .integer = errno};
        return 0;
    }
    close(ends[!child ? 0 : 1]);
    if (!child) be_child(ends[1], given[0].text);
    channel = ends[0];
    *result = (Any){INTEGER, .integer = 0};
    return 0;
}

/* exchange(commands, most, milliseconds): up to `most` bytes of the answer, which are fewer if the
 * child is silent for that long. If it has died, its wait status. */
EXPORTED(exchange) {
    Bytes left = *given[0].bytes;
    size_t most = given[1].integer;
    for (ssize_t sent; left.size; left.data += sent, left.size -= sent)
        if ((sent = send(channel, left.data, left.size, MSG_NOSIGNAL)) < 0) break;
    reply = (Bytes){realloc(reply.data, most + 1), 0};
    *result = (Any){BYTES, .bytes = &reply};
    while (reply.size < most && poll(&(struct pollfd){channel, POLLIN}, 1, given[2].integer) > 0) {
        ssize_t got = recv(channel, reply.data + reply.size, most - reply.size, 0);
        if (got <= 0) {
            *result = (Any){INTEGER, .integer = end_child()};
            break;
        }
        reply.size += got;
    }
    return 0;
}
