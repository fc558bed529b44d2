/* Copies with streaming stores and folds the CRC with carry-less products, 128 bytes at a time.
 *
 * copy_crc.h includes this once for each vector width, with NAME, TARGET, VECTOR, LOAD, STREAM and MULTIPLY defined.
 */
#define VECTORS (int)(128 / sizeof(VECTOR))

__attribute__((target(TARGET))) static uint32_t NAME(uint8_t *to, const uint8_t *from, size_t size, uint32_t crc,
                                                     const uint8_t *next) {
    size_t head = -(uintptr_t)to & 63;
    if (size < head + 512) return copy_crc_chains(to, from, size, crc, next);
    if (head) crc = copy_crc_chains(to, from, head, crc, next);
    to += head, from += head, size -= head;

    VECTOR factors = LOAD((const VECTOR *)fold_factors), sums[VECTORS], held[VECTORS];
    for (int lane = 0; lane < VECTORS; lane++) {
        held[lane] = LOAD((const VECTOR *)from + lane);
        __asm__("" : "+v"(held[lane])); /* or the compiler may read the source twice */
        sums[lane] = held[lane];
    }
    sums[0] ^= (VECTOR){crc};
    size_t at = 128, early_bytes = tuning.early_bytes;
    for (; at + 128 <= size; at += 128) {
        size_t reach = at + PAGE_BYTES;
        uintptr_t ahead = reach < size ? (uintptr_t)from + reach : (uintptr_t)next + (reach - size);
        __builtin_prefetch((const void *)ahead);
        __builtin_prefetch((const void *)(ahead + 64));
        if ((ahead & (PAGE_BYTES - 1)) < early_bytes && reach + PAGE_BYTES < size) {
            __builtin_prefetch((const void *)(ahead + PAGE_BYTES), 0, 2);
            __builtin_prefetch((const void *)(ahead + PAGE_BYTES + 64), 0, 2);
        }
        /* The stores lag one round behind. Intel CPUs delay a load that has the page offset of a recent store, and
         * tensors tend to begin 64 bytes into a page. */
        VECTOR bytes[VECTORS];
        for (int lane = 0; lane < VECTORS; lane++) {
            bytes[lane] = LOAD((const VECTOR *)(from + at) + lane);
            __asm__("" : "+v"(bytes[lane]));
        }
        for (int lane = 0; lane < VECTORS; lane++) {
            STREAM((VECTOR *)(to + at - 128) + lane, held[lane]);
            held[lane] = bytes[lane];
            sums[lane] = MULTIPLY(sums[lane], factors, 0x00) ^ MULTIPLY(sums[lane], factors, 0x11) ^ bytes[lane];
        }
    }
    /* The 128 folded bytes have the same remainder as all the bytes that went into them. */
    VECTOR folded[VECTORS];
    for (int lane = 0; lane < VECTORS; lane++) {
        STREAM((VECTOR *)(to + at - 128) + lane, held[lane]);
        folded[lane] = sums[lane];
    }
    crc = extend(0, (const uint8_t *)folded, sizeof folded);
    return at < size ? copy_crc_chains(to + at, from + at, size - at, crc, next) : crc;
}

#undef NAME
#undef TARGET
#undef VECTOR
#undef VECTORS
#undef LOAD
#undef STREAM
#undef MULTIPLY
