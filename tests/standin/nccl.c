/* A stand-in for the threads of libnccl.so.2 in a job that crosses a network. As in the real library they have no
 * names, and their functions are not exported. After NCCL 2.30.7, src/proxy.cc. */
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* How its time divides between polling and yielding is a guess. */
enum { POLLS_PER_YIELD = 4096 };

static volatile int is_open;

static void *progress(void *unused) {
    for (;;) {
        int seen = 0;
        for (int i = 0; i < POLLS_PER_YIELD; i++)
            seen |= is_open;
        seen ? sched_yield() : usleep(50000);
    }
}

static void *service(void *unused) {
    struct pollfd peers[] = {{eventfd(0, EFD_CLOEXEC), POLLIN}, {eventfd(0, EFD_CLOEXEC), POLLIN}};
    for (;;)
        poll(peers, 2, 500);
}

/* Not NCCL's calls: start the threads, and post an operation that never ends. */
void standinConnect(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, service, NULL);
    pthread_create(&thread, NULL, progress, NULL);
}

void standinOpenOperation(void) { is_open = 1; }
