/* A stand-in for libcuda.so.1: one stream per process, which does no work but can be waited for.
 * Only one thread of a process may use it. As cuda.h 13.0 says of the default policy, a wait spins and never yields. */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2 };
enum { SCHEDULE_MASK = 0x7, SCHEDULE_YIELD = 0x2, SCHEDULE_BLOCKING_SYNC = 0x4 };
enum { MAX_WAITS = 64 };

/* The stream is drained when its kernels have ended and every awaited word has reached its value. */
static double kernels_end;
static struct { const volatile uint32_t *word; uint32_t value; } waits[MAX_WAITS];
static int wait_count;
static unsigned schedule;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int drained(void) {
    while (wait_count && *waits[wait_count - 1].word >= waits[wait_count - 1].value)
        wait_count--;
    return !wait_count && now() >= kernels_end;
}

/* Sleep on a futex until the kernels end, or for a millisecond if they have ended. */
static void doze(void) {
    static uint32_t never_woken;
    double left = kernels_end - now();
    struct timespec timeout = {0, 1000000};
    if (left > 0 && isfinite(left))
        timeout = (struct timespec){(time_t)left, (long)((left - (time_t)left) * 1e9)};
    syscall(SYS_futex, &never_woken, FUTEX_WAIT_PRIVATE, 0, isfinite(left) ? &timeout : NULL);
}

static int synchronize(void) {
    while (!drained()) {
        if (schedule == SCHEDULE_BLOCKING_SYNC)
            doze();
        else if (schedule == SCHEDULE_YIELD)
            sched_yield();
    }
    return SUCCESS;
}

/* Not a driver call: queue a kernel that runs for this long. INFINITY never ends. */
int standinLaunch(double seconds) {
    double start = now();
    kernels_end = (kernels_end > start ? kernels_end : start) + seconds;
    return SUCCESS;
}

/* Hold the stream until *word >= value. A word in shared memory makes one rank wait for another. */
int cuStreamWaitValue32(void *stream, const uint32_t *word, uint32_t value, unsigned flags) {
    if (wait_count == MAX_WAITS)
        return OUT_OF_MEMORY;
    waits[wait_count].word = word;
    waits[wait_count++].value = value;
    return SUCCESS;
}

int cuCtxSetFlags(unsigned flags) {
    schedule = flags & SCHEDULE_MASK;
    return SUCCESS;
}

static void *poll_events(void *timeout_ms) {
    struct pollfd events[] = {{eventfd(0, EFD_CLOEXEC), POLLIN}, {eventfd(0, EFD_CLOEXEC), POLLIN}};
    for (;;)
        poll(events, 2, (intptr_t)timeout_ms);
}

static void start(const char *name, intptr_t timeout_ms) {
    pthread_t thread;
    pthread_create(&thread, NULL, poll_events, (void *)timeout_ms);
    pthread_setname_np(thread, name);
}

/* Every CUDA process has these two (nccl#1550). */
static void start_threads(void) {
    start("cuda00001400006", -1);
    start("cuda-EvtHandlr", 100);
}

int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_threads);
    return SUCCESS;
}

int cuCtxSynchronize(void) { return synchronize(); }
int cuEventSynchronize(void *event) { return synchronize(); }
int cuStreamSynchronize(void *stream) { return synchronize(); }
