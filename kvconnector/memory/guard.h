/* Turns a bus error in a mapped file into a failed block or query. */
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

/* Touching a mapped file that someone has cut raises SIGBUS. While a copy runs, that fails one block instead of
 * ending the engine. SQLite cannot be jumped out of, so while a thread queries, the lost page is replaced by zeros.
 * The handler is installed only meanwhile, so it never fights with another library's. */
#define PER_THREAD __thread __attribute__((tls_model("initial-exec"))) /* no allocation inside the handler */
static PER_THREAD sigjmp_buf *volatile escape;
static PER_THREAD volatile sig_atomic_t guarded_queries, lost_pages;
static struct sigaction outer_action;
static int guards; /* guarded by the GIL */
static uintptr_t page_bytes;

static int replace_page(void *address) {
    void *page = (void *)((uintptr_t)address & -page_bytes);
    return mmap(page, page_bytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == page;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    if (escape && info->si_code > 0) siglongjmp(*escape, 1);
    if (guarded_queries && info->si_code == BUS_ADRERR && replace_page(info->si_addr)) {
        lost_pages++;
        return;
    }
    sigaction(number, &outer_action, NULL);
    if (info->si_code <= 0) raise(number); /* a real fault repeats by itself on return */
}

static void enter_guard(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    if (guards++ == 0) sigaction(SIGBUS, &action, &outer_action);
}

static void leave_guard(void) {
    struct sigaction current;
    if (--guards == 0 && sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction == on_bus_error)
        sigaction(SIGBUS, &outer_action, NULL);
}

/* Copies between `enter_guard` and `leave_guard`. Returns 0 after a bus error. */
static int copy_guarded(void *to, const void *from, size_t bytes) {
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        escape = NULL;
        return 0;
    }
    escape = &here;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    memcpy(to, from, bytes);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    escape = NULL;
    return 1;
}
