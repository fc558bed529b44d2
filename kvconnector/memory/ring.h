/* Moves a batch of blocks to or from a GPU in chunks, with the GIL released once. gpu/ring.py prepares the transfer.
 *
 * A chunk is a few whole blocks, or a slice of one block that is larger than a slot. It takes one kernel launch, and
 * one DMA through a slot's pinned buffer or, if its objects are registered, a DMA straight from each run of them. */
#define SLOTS 2 /* in a lane, so that the host's copy of one chunk overlaps the DMA of another */
#define MOST_LANES 4
#define MOST_DIRECT_RUNS 32 /* in a chunk; more calls to the driver than this take longer than a host copy */
#define FRAGMENT_BYTES 40
#define RELAXED_CAPTURE 2

enum outcome { NOT_MOVED, STAGED, DIRECT, BUS_ERROR, STALE };

struct slot {
    uint64_t stream, event, pinned, device;
};

struct slice {
    int64_t first_fragment, fragments, offset, size;
};

/* The same fields, in the same order, as `_Transfer` in gpu/ring.py. */
struct transfer {
    int (*select)(uint64_t context);
    int (*swap_capture_mode)(int *mode);
    int (*copy_in)(uint64_t device, uint64_t host, size_t bytes, uint64_t stream);
    int (*copy_out)(uint64_t host, uint64_t device, size_t bytes, uint64_t stream);
    int (*launch)(uint64_t function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                  uint64_t stream, void **arguments, void **extra);
    int (*record)(uint64_t event, uint64_t stream);
    int (*wait)(uint64_t event);
    int (*drain)(uint64_t stream);
    uint64_t context, function;
    int64_t threads, shared_bytes, rows, steps, loading, lanes;
    const struct slot *slots;
    const struct slice *slices;
    int64_t slice_count, block_bytes, count, per_chunk, piece_bytes;
    uint64_t control_host, control_device; /* holds the kernel's tables, the fragments, the block ids and the checksums */
    int64_t fragments_at, blocks_at, crcs_at;
    const int64_t *objects;
    const uint8_t *registered, *is_shut;
    uint8_t *outcomes;
    uint64_t canary;
};

struct chunk {
    int64_t first, count; /* blocks; a free slot has none */
    const struct slice *slice;
    int is_direct;
};

/* What the lanes of one transfer share. Each lane is a thread with its own slots, and takes the next free blocks. */
struct team {
    const struct transfer *transfer;
    int64_t next_block;
    int error;
    PyThread_type_lock started;
};

struct lane {
    struct team *team;
    const struct slot *slots;
    PyThread_type_lock finished;
};

/* Records the first error of any lane. Returns whether there has been none. */
static int succeeded(struct team *team, int error) {
    int none = 0;
    if (error) __atomic_compare_exchange_n(&team->error, &none, error, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return !__atomic_load_n(&team->error, __ATOMIC_RELAXED);
}

/* Without the relaxed mode, a wait on this thread would fail a CUDA graph that the engine is capturing. */
static int select_device(const struct transfer *t) {
    int mode = RELAXED_CAPTURE, error = t->select(t->context);
    return error ? error : t->swap_capture_mode(&mode);
}

static int continues_run(const struct transfer *t, const struct chunk *chunk, int64_t at) {
    return at > chunk->first && t->objects[at] == t->objects[at - 1] + t->block_bytes;
}

static int can_go_direct(const struct transfer *t, const struct chunk *chunk) {
    int runs = 0;
    for (int64_t at = chunk->first; at < chunk->first + chunk->count; at++)
        if (!t->registered[at] || (runs += !continues_run(t, chunk, at)) > MOST_DIRECT_RUNS) return 0;
    return 1;
}

static int dma(const struct transfer *t, const struct slot *slot, uint64_t host, int64_t in_slot, int64_t bytes) {
    return t->loading ? t->copy_in(slot->device + in_slot, host, bytes, slot->stream)
                      : t->copy_out(host, slot->device + in_slot, bytes, slot->stream);
}

static int queue_dma(const struct transfer *t, const struct slot *slot, const struct chunk *chunk) {
    int64_t size = chunk->slice->size, in_slot = 0, end = chunk->first + chunk->count;
    if (!chunk->is_direct) return dma(t, slot, slot->pinned, 0, chunk->count * size);
    for (int64_t at = chunk->first; at < end;) {
        int64_t host = t->objects[at] + chunk->slice->offset, left = size;
        while (++at < end && continues_run(t, chunk, at)) left += size;
        while (left) { /* one DMA cannot span two pieces that were registered separately */
            int64_t in_piece = t->piece_bytes - host % t->piece_bytes, bytes = left < in_piece ? left : in_piece;
            int error = dma(t, slot, host, in_slot, bytes);
            if (error) return error;
            host += bytes, in_slot += bytes, left -= bytes;
        }
    }
    return 0;
}

static int queue_kernel(const struct transfer *t, const struct slot *slot, const struct chunk *chunk) {
    const struct slice *slice = chunk->slice;
    uint64_t control = t->control_device;
    /* The arguments of `move` in gpu/triton_kernel.py. Triton adds pointers to scratch memory, which stay null. */
    uint64_t values[12] = {control,
                           control + t->fragments_at + slice->first_fragment * FRAGMENT_BYTES,
                           slice->fragments,
                           control + t->blocks_at + chunk->first * sizeof(int64_t),
                           control + t->crcs_at + chunk->first * sizeof(uint32_t),
                           slot->device - slice->offset,
                           slice->size,
                           t->steps};
    void *arguments[12];
    for (int at = 0; at < 12; at++) arguments[at] = values + at;
    return t->launch(t->function, (slice->fragments + t->rows - 1) / t->rows, chunk->count, 1, t->threads, 1, 1,
                     t->shared_bytes, slot->stream, arguments, NULL);
}

/* Copies between the chunk's objects and the slot's pinned buffer. */
static void stage(const struct transfer *t, const struct slot *slot, const struct chunk *chunk) {
    uint8_t *pinned = (uint8_t *)(uintptr_t)slot->pinned;
    for (int64_t at = chunk->first; at < chunk->first + chunk->count; at++, pinned += chunk->slice->size) {
        uint8_t *object = (uint8_t *)(uintptr_t)(t->objects[at] + chunk->slice->offset);
        if (!copy_guarded(t->loading ? pinned : object, t->loading ? object : pinned, chunk->slice->size))
            t->outcomes[at] = BUS_ERROR;
    }
}

/* Once a file has been cut, the pages that the GPU has registered are no longer the file's. So before a direct save,
 * each object's last bytes are set to a random canary, which the DMA must overwrite. A cut always takes those. */
static void use_canaries(const struct transfer *t, const struct chunk *chunk, int is_after) {
    for (int64_t at = chunk->first; at < chunk->first + chunk->count; at++) {
        uint64_t seen = ~t->canary;
        void *tail = (void *)(uintptr_t)(t->objects[at] + t->block_bytes - sizeof seen);
        if (!(is_after ? copy_guarded(&seen, tail, sizeof seen) : copy_guarded(tail, &t->canary, sizeof seen)))
            t->outcomes[at] = BUS_ERROR;
        else if (seen == t->canary)
            t->outcomes[at] = STALE;
    }
}

static int start_chunk(const struct transfer *t, const struct slot *slot, const struct chunk *chunk) {
    if (t->loading && !chunk->is_direct) stage(t, slot, chunk);
    int error = t->loading ? queue_dma(t, slot, chunk) : queue_kernel(t, slot, chunk);
    if (!error) error = t->loading ? queue_kernel(t, slot, chunk) : queue_dma(t, slot, chunk);
    return error ? error : t->record(slot->event, slot->stream);
}

static int finish_chunk(const struct transfer *t, const struct slot *slot, struct chunk *chunk) {
    int error = chunk->count ? t->wait(slot->event) : 0;
    if (chunk->count && !error && !t->loading) {
        if (!chunk->is_direct)
            stage(t, slot, chunk);
        else if (chunk->slice == t->slices + t->slice_count - 1)
            use_canaries(t, chunk, 1);
    }
    chunk->count = 0;
    return error;
}

static void run_lane(const struct lane *lane) {
    struct team *team = lane->team;
    const struct transfer *t = team->transfer;
    struct chunk in_slot[SLOTS] = {{0}};
    int turn = 0;
    while (succeeded(team, 0) && !__atomic_load_n(t->is_shut, __ATOMIC_RELAXED)) {
        struct chunk chunk = {.first = __atomic_fetch_add(&team->next_block, t->per_chunk, __ATOMIC_RELAXED)};
        if (chunk.first >= t->count) break;
        chunk.count = t->count - chunk.first < t->per_chunk ? t->count - chunk.first : t->per_chunk;
        chunk.is_direct = can_go_direct(t, &chunk);
        memset(t->outcomes + chunk.first, chunk.is_direct ? DIRECT : STAGED, chunk.count);
        if (chunk.is_direct && !t->loading) use_canaries(t, &chunk, 0);
        for (chunk.slice = t->slices; chunk.slice < t->slices + t->slice_count; chunk.slice++) {
            if (!succeeded(team, finish_chunk(t, lane->slots + turn, in_slot + turn))) break;
            if (!succeeded(team, start_chunk(t, lane->slots + turn, &chunk))) break;
            in_slot[turn] = chunk;
            turn = (turn + 1) % SLOTS;
        }
    }
    for (int left = SLOTS; left; left--, turn = (turn + 1) % SLOTS)
        if (!succeeded(team, finish_chunk(t, lane->slots + turn, in_slot + turn)))
            t->drain(lane->slots[turn].stream); /* even after an error, no work is left running */
}

static void help(void *argument) {
    const struct lane *lane = argument;
    PyThread_acquire_lock(lane->team->started, WAIT_LOCK);
    PyThread_release_lock(lane->team->started);
    if (succeeded(lane->team, select_device(lane->team->transfer))) run_lane(lane);
    PyThread_release_lock(lane->finished);
}

static PyThread_type_lock held_lock(void) {
    PyThread_type_lock lock = PyThread_allocate_lock();
    if (lock) PyThread_acquire_lock(lock, WAIT_LOCK);
    return lock;
}

/* Python's own threads are used because those of pthread.h would tie the wheel to the C library that built it. */
static int start_helper(struct lane *lane) {
    if (!(lane->finished = held_lock())) return 0;
    if (PyThread_start_new_thread(help, lane) != (unsigned long)-1) return 1;
    PyThread_free_lock(lane->finished);
    return 0;
}

static PyObject *run_ring(PyObject *module, PyObject *arguments) {
    (void)module;
    struct transfer t;
    const char *packed;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "y#", &packed, &bytes)) return NULL;
    if (bytes != sizeof t) return PyErr_Format(PyExc_ValueError, "the C kernel is from another version: reinstall");
    memcpy(&t, packed, sizeof t);
    struct team team = {.transfer = &t, .started = held_lock()};
    if (!team.started) return PyErr_NoMemory();
    struct lane lanes[MOST_LANES];
    for (int at = 0; at < MOST_LANES; at++) lanes[at] = (struct lane){&team, t.slots + (at < t.lanes ? at * SLOTS : 0), NULL};
    int running = 1;
    while (running < t.lanes && running < MOST_LANES && start_helper(lanes + running)) running++;

    enter_guard();
    Py_BEGIN_ALLOW_THREADS
    uint64_t stream = t.slots->stream, crc_bytes = t.count * sizeof(uint32_t);
    if (succeeded(&team, select_device(&t))) {
        succeeded(&team, t.copy_in(t.control_device, t.control_host, t.crcs_at + crc_bytes, stream));
        succeeded(&team, t.drain(stream));
    }
    PyThread_release_lock(team.started);
    run_lane(lanes);
    for (int at = 1; at < running; at++) {
        PyThread_acquire_lock(lanes[at].finished, WAIT_LOCK);
        PyThread_free_lock(lanes[at].finished);
    }
    if (succeeded(&team, 0)) {
        succeeded(&team, t.copy_out(t.control_host + t.crcs_at, t.control_device + t.crcs_at, crc_bytes, stream));
        succeeded(&team, t.drain(stream));
    }
    Py_END_ALLOW_THREADS
    leave_guard();
    PyThread_free_lock(team.started);
    return PyLong_FromLong(team.error);
}
