/* Gathers or scatters a batch of blocks and checksums them, with the GIL released once. */
#include <pyconfig.h>
#ifndef Py_GIL_DISABLED /* a free-threaded Python has no limited API */
#define Py_LIMITED_API 0x030A0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <unistd.h>

#include "copy_crc.h"
#include "guard.h"
#include "ring.h"

#define PIECES_AHEAD 2

struct region {
    int64_t address, stride, size;
};

struct batch {
    copy_crc_fn copy;
    int scatter;
    const struct region *regions;
    Py_ssize_t region_count, count;
    const int64_t *blocks, *objects;
    uint32_t *crcs;
    uint8_t *faults;
};

/* A piece of a batch: the part of the block `at` that lies in `region`, and at `offset` in the block's object. */
struct cursor {
    Py_ssize_t at, tile;
    const struct region *region;
    int64_t offset;
};

static struct method methods[4];
static int method_count;

static inline uint8_t *in_engine(const struct batch *batch, struct cursor piece) {
    return (uint8_t *)(uintptr_t)(piece.region->address + batch->blocks[piece.at] * piece.region->stride);
}

static inline uint8_t *in_object(const struct batch *batch, struct cursor piece) {
    return (uint8_t *)(uintptr_t)(batch->objects[piece.at] + piece.offset);
}

/* Goes to the next piece, or returns 0 after the last. A tile of blocks is copied one region at a time. */
static inline int step(const struct batch *batch, struct cursor *piece) {
    Py_ssize_t end = piece->tile + tuning.tile_blocks;
    if (end > batch->count) end = batch->count;
    if (piece->at + 1 < end)
        piece->at++;
    else if (piece->region + 1 < batch->regions + batch->region_count)
        *piece = (struct cursor){piece->tile, piece->tile, piece->region + 1, piece->offset + piece->region->size};
    else if (end < batch->count)
        *piece = (struct cursor){end, end, batch->regions, 0};
    else
        return 0;
    return 1;
}

/* Copies from `*current` to the batch's end. A bus error leaves `*current` at the piece that caused it. */
__attribute__((noinline)) static void move_pieces(const struct batch *batch, volatile struct cursor *current) {
    struct cursor next = *current, later = next;
    int warms = !batch->scatter || tuning.warms_destinations;
    for (int ahead = 0; ahead < PIECES_AHEAD; ahead++) step(batch, &later);
    for (int more = 1; more; step(batch, &later)) {
        struct cursor piece = *current = next;
        more = step(batch, &next);
        if (batch->faults[piece.at]) continue;
        if (warms) { /* each piece lies on other pages, and touching both its ends early hides the page walks */
            __builtin_prefetch(in_engine(batch, later));
            __builtin_prefetch(in_engine(batch, later) + later.region->size - 1);
        }
        const uint8_t *soon = batch->scatter ? in_object(batch, later) : in_engine(batch, later);
        for (int line = 0; line < tuning.first_lines; line++) __builtin_prefetch(soon + 64 * line, 0, 2);
        uint8_t *engine = in_engine(batch, piece), *object = in_object(batch, piece);
        uint32_t *crc = batch->crcs + piece.at;
        *crc = ~(batch->scatter ? batch->copy(engine, object, piece.region->size, ~*crc, in_object(batch, next))
                                : batch->copy(object, engine, piece.region->size, ~*crc, in_engine(batch, next)));
    }
}

static void move_guarded(const struct batch *batch) {
    volatile struct cursor current = {0, 0, batch->regions, 0};
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) batch->faults[current.at] = 1;
    escape = &here;
    move_pieces(batch, &current);
    escape = NULL;
}

static PyObject *move(PyObject *module, PyObject *arguments) {
    (void)module;
    int method;
    struct batch batch;
    unsigned long long regions, blocks, objects, crcs, faults;
    if (!PyArg_ParseTuple(arguments, "ipKnKKKKn", &method, &batch.scatter, &regions, &batch.region_count, &blocks,
                          &objects, &crcs, &faults, &batch.count))
        return NULL;
    if (method < 0 || method >= method_count) return PyErr_Format(PyExc_ValueError, "no method %d", method);
    if (batch.count <= 0 || batch.region_count <= 0) Py_RETURN_NONE;
    batch.copy = methods[method].copy;
    batch.regions = (const struct region *)(uintptr_t)regions;
    batch.blocks = (const int64_t *)(uintptr_t)blocks, batch.objects = (const int64_t *)(uintptr_t)objects;
    batch.crcs = (uint32_t *)(uintptr_t)crcs, batch.faults = (uint8_t *)(uintptr_t)faults;

    enter_guard();
    Py_BEGIN_ALLOW_THREADS
    memset(batch.faults, 0, batch.count);
    move_guarded(&batch);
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
    {"run_ring", run_ring, METH_VARARGS, "Move a batch of blocks to or from a GPU. Returns the driver's error, or 0."},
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
        choose_tuning();
        method_count = usable_methods(methods);
    }
    return PyModule_Create(&definition);
}
