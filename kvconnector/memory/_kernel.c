/* Gathers or scatters a batch of blocks and checksums them, with the GIL released once. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "copy_crc.h"

#define PIECES_AHEAD 2

struct region {
    int64_t address, stride, size;
};

struct batch {
    copy_crc_fn copy;
    int scatter;
    const struct region *regions;
    Py_ssize_t region_count;
};

static struct method methods[3];
static int method_count;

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

static inline uint8_t *piece_of(const struct region *region, int64_t block) {
    return (uint8_t *)(uintptr_t)(region->address + block * region->stride);
}

__attribute__((noinline)) static uint32_t move_block(const struct batch *batch, int64_t block, uint8_t *object,
                                                     uint32_t crc) {
    const struct region *end = batch->regions + batch->region_count;
    for (const struct region *region = batch->regions; region < end; object += region->size, region++) {
        uint8_t *piece = piece_of(region, block);
        /* Each piece lies on other pages. Touching both its ends early hides the page walks, which under a
         * hypervisor cost as much as copying a small piece. */
        if (end - region > PIECES_AHEAD) {
            const uint8_t *later = piece_of(region + PIECES_AHEAD, block);
            __builtin_prefetch(later);
            __builtin_prefetch(later + region[PIECES_AHEAD].size - 1);
        }
        if (batch->scatter)
            crc = batch->copy(piece, object, region->size, crc, object + region->size);
        else
            crc = batch->copy(object, piece, region->size, crc, region + 1 < end ? piece_of(region + 1, block) : piece);
    }
    return crc;
}

/* Returns whether the block faulted. */
static int move_guarded(const struct batch *batch, int64_t block, uint8_t *object, uint32_t *crc) {
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        escape = NULL;
        return 1;
    }
    escape = &here;
    *crc = ~move_block(batch, block, object, ~*crc);
    escape = NULL;
    return 0;
}

static PyObject *move(PyObject *module, PyObject *arguments) {
    (void)module;
    int method;
    struct batch batch;
    unsigned long long regions, blocks, objects, crcs, faults;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(arguments, "ipKnKKKKn", &method, &batch.scatter, &regions, &batch.region_count, &blocks,
                          &objects, &crcs, &faults, &count))
        return NULL;
    if (method < 0 || method >= method_count) return PyErr_Format(PyExc_ValueError, "no method %d", method);
    batch.copy = methods[method].copy;
    batch.regions = (const struct region *)(uintptr_t)regions;

    enter_guard();
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; at < count; at++) {
        int64_t block = ((const int64_t *)(uintptr_t)blocks)[at];
        uint8_t *object = (uint8_t *)(uintptr_t)((const int64_t *)(uintptr_t)objects)[at];
        ((uint8_t *)(uintptr_t)faults)[at] = move_guarded(&batch, block, object, (uint32_t *)(uintptr_t)crcs + at);
    }
    finish_stores();
    Py_END_ALLOW_THREADS
    leave_guard();
    Py_RETURN_NONE;
}

static PyObject *raise_shield(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    enter_guard();
    guarded_queries++;
    return PyLong_FromLong(lost_pages);
}

static PyObject *lower_shield(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    guarded_queries--;
    leave_guard();
    return PyLong_FromLong(lost_pages);
}

static PyObject *method_names(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyTuple_New(method_count);
    for (int at = 0; names && at < method_count; at++) {
        PyObject *name = PyUnicode_FromString(methods[at].name);
        if (!name || PyTuple_SetItem(names, at, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef functions[] = {
    {"move", move, METH_VARARGS, "Move a batch of blocks, given the addresses of its arrays."},
    {"methods", method_names, METH_NOARGS, "Name the methods that this CPU can run, fastest first."},
    {"raise_shield", raise_shield, METH_NOARGS, "Give this thread zeros for lost pages. Returns its count of them."},
    {"lower_shield", lower_shield, METH_NOARGS, "Undo raise_shield. Returns this thread's count of lost pages."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) {
    if (!method_count) {
        page_bytes = sysconf(_SC_PAGESIZE);
        make_tables();
        method_count = usable_methods(methods);
    }
    return PyModule_Create(&definition);
}
