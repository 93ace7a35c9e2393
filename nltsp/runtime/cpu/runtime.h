/* The runtime's interface to a library's own code. It includes nothing, so it compiles quickly. */

typedef void Body(void **arguments);

/* Every exported function goes through this. It runs `body` on a stack of the runtime's own, with
 * `nltsp_threads` threads for its parallel loops. */
__attribute__((visibility("hidden"))) void nltsp_enter(Body *body, void **arguments);

/* Calls a function that takes `count` pointers one by one. `arguments` has room for MAX_SPREAD. */
enum { MAX_SPREAD = 64 };
__attribute__((visibility("hidden"))) void nltsp_spread(void *function, __INTPTR_TYPE__ count,
                                                        void **arguments);

extern int nltsp_threads;

/* A parallel loop, as TVM compiles it: a function that runs task `task` of `group->tasks`. Our loops
 * have a task for each span of iterations: `from * 2 * WHOLE + to` runs the iterations from
 * `from / WHOLE` of the way to `to / WHOLE`. See parallel.py. */
enum { WHOLE = 1 << 14, SPANS = 1 << 30 };

typedef struct {
    void *barrier;
    int tasks;
} Group;

typedef int Loop(int task, Group *group, void *closure);

extern int (*__TVMBackendParallelLaunch)(Loop *loop, void *closure, int unused);
