/* The runtime, which is linked into every library: the threads and stacks on which kernels run.
 *
 * A call takes a team, which is a stack and some workers, and gives it back when it returns. In a
 * parallel loop each thread starts on a share of its own, the same from loop to loop so that its
 * cache stays useful, and then steals from the other shares. So the caller waits only for work that
 * has been begun, and never for a worker to arrive. A thread that waits spins only while the thread
 * that it waits for is on a CPU.
 *
 * All the libraries of a process use the teams of the first that was loaded. */
#include "system.h"

enum {
    /* A thread that waits spins for FIRST_LOOK_US. Then it checks, at intervals that double up to
     * MAX_LOOK_US, whether to sleep. It always sleeps after SPIN_IN_CALL_US. A worker whose call
     * has returned sleeps after SPIN_AFTER_CALL_US. */
    FIRST_LOOK_US = 10,
    MAX_LOOK_US = 80,
    SPIN_IN_CALL_US = 2000,
    SPIN_AFTER_CALL_US = 80,
    /* A thread claims 1/PARTS_OF_THE_REST of what is left of a share, and at least 1/PARTS_OF_A_SHARE
     * of the whole share. Small claims cost little, and leave less undone if a thread loses its CPU. */
    PARTS_OF_THE_REST = 4,
    PARTS_OF_A_SHARE = 16,
    /* Once OpenMP has kept a caller waiting for STALL_US, it is avoided for SHUN_FACTOR times
     * as long as that wait. */
    STALL_US = 1000,
    SHUN_FACTOR = 50,
    MAX_SHUN_US = 1000000,

    MAX_THREADS = WHOLE / PARTS_OF_A_SHARE,
    STACK_BYTES = 8 << 20,
    LINE_BYTES = 128,
    /* A bit in a word that a thread waits on. It says that the thread sleeps, and must be woken. */
    ASLEEP = 1 << 30,
};

typedef struct {
    void (*parallel)(void (*run)(void *), void *argument, unsigned threads, unsigned flags);
    int (*thread_number)(void);
} OpenMp;

typedef struct Team Team;

/* One thread's place in a team. The first seat is the caller's. */
typedef struct {
    /* The unclaimed part of the thread's share, as `span` packs it. */
    _Alignas(LINE_BYTES) Word share;
    /* Zero once there is a loop that the worker has not seen. */
    Word idle;
    _Alignas(LINE_BYTES) atomic_bool working;
    _Atomic clockid_t clock;
    pthread_t thread;
    Team *team;
    char *guest_stack;
} Seat;

/* The threads of one call. A team lies in memory just above its caller's stack. */
struct Team {
    _Alignas(LINE_BYTES) atomic_bool taken;
    Team *_Atomic next;
    /* The call. `rank` other teams were in use when it began. */
    int threads, rank;
    const OpenMp *openmp;
    /* The count of workers, and the caller's CPUs, to which the workers are confined. */
    int workers, cpu_count;
    Cpus cpus;
    /* The loop. A worker may read the first three fields only while it holds a claim. */
    _Alignas(LINE_BYTES) Loop *loop;
    void *closure;
    uint64_t float_mode;
    atomic_int width;
    _Alignas(LINE_BYTES) Word unfinished;
    Seat seats[MAX_THREADS];
};

static Team *_Atomic teams;
static pthread_key_t own_team;
/* The threads that all the calls under way would like to have. */
static atomic_int demand;
static _Atomic int64_t openmp_shunned_until_us;
/* Whether each thread is pinned to one CPU, which makes timing steadier. */
static bool pins_threads;

static int least(int a, int b) { return a < b ? a : b; }

/* Waiting. */

static void wait_for_zero(Word *word, bool (*may_spin)(Seat *, int waited_us), Seat *own) {
    /* Time in which this thread is itself off its CPU does not count. */
    for (int waited_us = 0; atomic_load(word) && (!waited_us || may_spin(own, waited_us));) {
        int span_us = waited_us ? least(waited_us, MAX_LOOK_US) : FIRST_LOOK_US;
        for (int64_t end_us = now_us() + span_us; now_us() < end_us;)
            for (int turn = 0; turn < 16; turn++, relax())
                if (!atomic_load(word)) return;
        waited_us += span_us;
    }
    for (uint32_t seen; (seen = atomic_load(word)) & ~ASLEEP;)
        if (atomic_compare_exchange_strong(word, &seen, seen | ASLEEP))
            sleep_while(word, seen | ASLEEP);
}

static bool worker_may_spin(Seat *own, int waited_us) {
    Team *team = own->team;
    bool is_needed = team->taken && own - team->seats < team->width;
    return waited_us < (is_needed ? SPIN_IN_CALL_US : SPIN_AFTER_CALL_US) &&
           is_running(team->seats[0].clock);
}

static bool caller_may_spin(Seat *own, int waited_us) {
    for (Seat *seat = own + 1; seat <= own + own->team->workers; seat++)
        if (seat->working && !is_running(seat->clock)) return false;
    return waited_us < SPIN_IN_CALL_US;
}

/* Sharing out a loop. */

static uint32_t span(int from, int to) { return from * 2 * WHOLE + to; }

/* Claims a span from the front of the thread's own share or the back of another's. Zero if empty. */
static uint32_t claim(Word *share, bool is_own, int smallest) {
    for (uint32_t seen = atomic_load(share);;) {
        int from = seen / (2 * WHOLE), to = seen % (2 * WHOLE), left = to - from;
        if (!left) return 0;
        int part = left / PARTS_OF_THE_REST > smallest ? left / PARTS_OF_THE_REST : smallest;
        int size = left - part < smallest ? left : part, cut = is_own ? from + size : to - size;
        uint32_t front = span(from, cut), back = span(cut, to);
        if (atomic_compare_exchange_weak(share, &seen, is_own ? back : front))
            return is_own ? front : back;
    }
}

static void work(Team *team, int own) {
    int width = team->width, done = 0, smallest = WHOLE / PARTS_OF_A_SHARE / width;
    uint64_t own_mode = float_mode();
    for (int step = 0; own < width && step < width; step++) {
        Word *share = &team->seats[(own + step) % width].share;
        for (uint32_t task; (task = claim(share, !step, smallest));) {
            comes_after(&team->loop);
            /* A result must not depend on which thread came first. */
            if (float_mode() != team->float_mode) set_float_mode(team->float_mode);
            team->loop(task, &(Group){NULL, SPANS}, team->closure);
            comes_before(&team->unfinished);
            done += task % (2 * WHOLE) - task / (2 * WHOLE);
        }
    }
    if (float_mode() != own_mode) set_float_mode(own_mode);
    if (done && atomic_fetch_sub(&team->unfinished, done) == (uint32_t)(ASLEEP | done))
        wake(&team->unfinished);
}

static void *be_worker(void *seat) {
    Seat *own = seat;
    own->clock = own_clock();
    for (;;) {
        wait_for_zero(&own->idle, worker_may_spin, own);
        atomic_exchange(&own->idle, 1);
        atomic_store_explicit(&own->working, true, memory_order_release);
        work(own->team, own - own->team->seats);
        atomic_store_explicit(&own->working, false, memory_order_release);
    }
    return NULL;
}

/* Starts and wakes `count` workers. If one cannot be started, the others take its share. */
static void call_workers(Team *team, int count) {
    while (team->workers < count) {
        Seat *seat = &team->seats[team->workers + 1];
        seat->team = team;
        if (!start_thread(&seat->thread, be_worker, seat, STACK_BYTES)) break;
        team->workers++;
        if (pins_threads) confine(seat->thread, &team->cpus, team->workers);
    }
    for (Seat *seat = team->seats + 1; seat <= team->seats + count; seat++)
        if (atomic_exchange(&seat->idle, 0) & ASLEEP) wake(&seat->idle);
}

/* Borrowing OpenMP's threads. They spin for milliseconds after each of PyTorch's operators, and our
 * workers would have to share the cores with them. But OpenMP waits for every one of its threads,
 * which takes long if other programs have the cores. */

static void work_as_guest(void **arguments) {
    Team *team = arguments[0];
    work(team, (Seat *)arguments[1] - team->seats);
}

static void be_guest(void *argument) {
    void **arguments = argument;
    Team *team = arguments[0];
    Seat *own = &team->seats[team->openmp->thread_number()];
    if (own == team->seats) {
        int64_t start_us = now_us();
        work(team, 0);
        *(int64_t *)arguments[1] = now_us() - start_us;
    } else if (own->guest_stack || (own->guest_stack = fenced_pages(STACK_BYTES))) {
        on_stack((void *[]){team, own}, work_as_guest, own->guest_stack + STACK_BYTES);
    }
}

static bool borrow_openmp(Team *team, int width) {
    int64_t start_us, worked_us;
    if (!team->openmp || (start_us = now_us()) < openmp_shunned_until_us) return false;
    team->openmp->parallel(be_guest, (void *[]){team, &worked_us}, width, 0);
    int64_t end_us = now_us(), waited_us = end_us - start_us - worked_us;
    if (waited_us > worked_us + STALL_US)
        openmp_shunned_until_us =
            end_us + (waited_us < MAX_SHUN_US / SHUN_FACTOR ? waited_us * SHUN_FACTOR : MAX_SHUN_US);
    return true;
}

/* Teams. */

/* Confines the workers to the CPUs of their present caller. */
static void follow_caller(Team *team) {
    clockid_t clock = own_clock();
    if (team->seats[0].clock == clock) return;
    Cpus before = team->cpus;
    team->seats[0].clock = clock;
    team->cpu_count = find_cpus(&team->cpus);
    if (pins_threads) confine(pthread_self(), &team->cpus, 0);
    if (!__builtin_memcmp(&before, &team->cpus, sizeof before)) return;
    for (int at = 1; at <= team->workers; at++) confine(team->seats[at].thread, &team->cpus, -1);
}

/* A call on its own has all the threads that it asks for. Calls at the same time share the CPUs. */
static int width_for(Team *team) {
    int threads = team->threads, cpus = team->cpu_count, all = demand;
    if (all > threads && all > cpus) threads = least(threads, threads * cpus / all);
    return team->rank ? least(threads, cpus - team->rank) : threads;
}

static void run_loop(Team *team, Loop *loop, void *closure) {
    int width = team && team->threads > 1 ? (follow_caller(team), width_for(team)) : 1;
    if (width <= 1) {
        loop(span(0, WHOLE), &(Group){NULL, SPANS}, closure);
        return;
    }
    team->loop = loop, team->closure = closure, team->float_mode = float_mode();
    comes_before(&team->loop);
    atomic_store_explicit(&team->width, width, memory_order_relaxed);
    atomic_store_explicit(&team->unfinished, WHOLE, memory_order_relaxed);
    for (int at = 0; at < width; at++) {
        uint32_t share = span(WHOLE * at / width, WHOLE * (at + 1) / width);
        atomic_store_explicit(&team->seats[at].share, share, memory_order_release);
    }
    if (!borrow_openmp(team, width)) {
        call_workers(team, width - 1);
        work(team, 0);
    }
    wait_for_zero(&team->unfinished, caller_may_spin, team->seats);
    comes_after(&team->unfinished);
}

/* The first team that is free, a new one if none is, or NULL if there is no memory for one. */
static Team *take_team(void) {
    Team *_Atomic *link = &teams;
    for (int rank = 0;; rank++, link = &(*link)->next) {
        if (!*link) {
            char *stack = fenced_pages(STACK_BYTES + sizeof(Team));
            if (!stack) return NULL;
            Team *fresh = (Team *)(stack + STACK_BYTES), *none = NULL;
            fresh->seats[0].team = fresh;
            /* If another thread has added one meanwhile, this one goes behind that. */
            for (Team *_Atomic *end = link; !atomic_compare_exchange_strong(end, &none, fresh);)
                end = &none->next, none = NULL;
        }
        Team *team = *link;
        if (!team->taken && !atomic_exchange(&team->taken, true)) {
            team->rank = rank;
            return team;
        }
    }
}

static void enter(Body *body, void **arguments, int threads, const OpenMp *openmp) {
    Team *team = pthread_getspecific(own_team) ? NULL : take_team();
    if (!team) {
        body(arguments);
        return;
    }
    team->threads = threads < 1 ? 1 : least(threads, MAX_THREADS), team->openmp = openmp;
    demand += team->threads;
    pthread_setspecific(own_team, team);
    comes_after(team);
    on_stack(arguments, body, (char *)team);
    comes_before(team);
    pthread_setspecific(own_team, NULL);
    demand -= team->threads;
    atomic_store_explicit(&team->taken, false, memory_order_release);
}

static void launch_entered(void **arguments) {
    run_loop(pthread_getspecific(own_team), (Loop *)arguments[0], arguments[1]);
}

/* Runs in a forked child, which has none of its parent's threads and must start its own. */
static void forget_teams(void) {
    teams = NULL;
    demand = 0;
    openmp_shunned_until_us = INT64_MAX;
}

/* What the libraries of a process share. A release that changes any of it, or `OpenMp` or `Loop`,
 * must change the number in the name. */
typedef struct {
    void (*enter)(Body *, void **arguments, int threads, const OpenMp *);
    Body *launch;
} Runtime;

__attribute__((used)) static const Runtime own_runtime = {enter, launch_entered};
extern const Runtime *nltsp_runtime_1;
ONE_PER_PROCESS(nltsp_runtime_1, own_runtime);

__attribute__((constructor)) static void start(void) {
    if (nltsp_runtime_1 != &own_runtime) return;
    if (pthread_key_create(&own_team, NULL) || pthread_atfork(NULL, NULL, forget_teams)) abort();
    pins_threads = getenv("NLTSP_PIN_THREADS");
}

/* What each library has of its own. */

int nltsp_threads = 1;
const OpenMp *nltsp_openmp;

/* A program that is linked against the library has a copy of `nltsp_threads`, and sets the copy. A
 * program that uses dlsym sets the library's own variable, which `own_threads` always names. */
#ifdef __ELF__
extern volatile int own_threads __attribute__((alias("nltsp_threads"), visibility("hidden")));
#else
#define own_threads nltsp_threads
#endif

void nltsp_enter(Body *body, void **arguments) {
    int threads = own_threads != 1 ? own_threads : nltsp_threads;
    nltsp_runtime_1->enter(body, arguments, threads, nltsp_openmp);
}

/* Runs a parallel loop. It enters the runtime too, because a stage may be called by itself. */
static int launch(Loop *loop, void *closure, int unused) {
    (void)unused;
    nltsp_enter(nltsp_runtime_1->launch, (void *[]){(void *)loop, closure});
    return 0;
}

/* The code that TVM generates calls through this pointer. */
int (*__TVMBackendParallelLaunch)(Loop *, void *, int) = launch;

#include "sizing.h"
#include "walk.h"
