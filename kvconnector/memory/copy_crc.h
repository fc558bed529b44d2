/* Copies bytes and extends their CRC32C in one pass, in the fastest way that the CPU offers.
 *
 * Every method checksums the very bytes that it stores, never a second read of the source, which another
 * process may be changing. `crc` is the raw register: the caller inverts it before and after.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#define HAS_INSTRUCTION 1
#define INSTRUCTION __attribute__((target("sse4.2")))
#define CRC_BYTE(crc, byte) _mm_crc32_u8(crc, byte)
#define CRC_WORD(crc, word) ((uint32_t)_mm_crc32_u64(crc, word))
#elif defined(__aarch64__) && defined(__linux__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#include <sys/auxv.h>
#define HAS_INSTRUCTION 1
#ifdef __clang__
#define INSTRUCTION __attribute__((target("crc")))
#define CRC_BYTE __builtin_arm_crc32cb
#define CRC_WORD __builtin_arm_crc32cd
#else
#include <arm_acle.h>
#define INSTRUCTION __attribute__((target("+crc")))
#define CRC_BYTE __crc32cb
#define CRC_WORD __crc32cd
#endif
#endif

/* `next` is where the following call will read, for prefetching. It is never dereferenced. */
typedef uint32_t (*copy_crc_fn)(uint8_t *to, const uint8_t *from, size_t size, uint32_t crc, const uint8_t *next);

#define POLYNOMIAL 0x82F63B78u
#define LANE 1024

static uint32_t byte_table[256];
static uint32_t lane_table[4][256]; /* advances a register over LANE zero bytes */
static uint32_t fold_low, fold_high;

/* Multiplies by x^bits modulo the polynomial. Bit 31 is the coefficient of x^0. */
static uint32_t advance(uint32_t value, unsigned bits) {
    while (bits--) value = (value >> 1) ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

static void make_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) byte_table[byte] = advance(byte, 8);
    for (int bit = 0; bit < 32; bit++) {
        uint32_t advanced = advance(1u << bit, 8 * LANE);
        for (int byte = 0; byte < 256; byte++)
            if (byte >> (bit % 8) & 1) lane_table[bit / 8][byte] ^= advanced;
    }
    /* A fold moves 128 bits forward by 1024. A product of reflected values gains x^33 in the wider register. */
    fold_low = advance(1u << 31, 1024 + 64 - 33);
    fold_high = advance(1u << 31, 1024 - 33);
}

static uint32_t copy_crc_table(uint8_t *to, const uint8_t *from, size_t size, uint32_t crc, const uint8_t *next) {
    (void)next;
    memcpy(to, from, size);
    for (size_t at = 0; at < size; at++) crc = (crc >> 8) ^ byte_table[(crc ^ to[at]) & 255];
    return crc;
}

#ifdef HAS_INSTRUCTION
static inline uint64_t word_at(const uint8_t *address) {
    uint64_t word;
    memcpy(&word, address, 8);
    return word;
}

static inline uint32_t skip_lane(uint32_t crc) {
    return lane_table[0][crc & 255] ^ lane_table[1][crc >> 8 & 255] ^ lane_table[2][crc >> 16 & 255] ^
           lane_table[3][crc >> 24];
}

INSTRUCTION static inline uint32_t extend(uint32_t crc, const uint8_t *bytes, size_t size) {
    for (; size >= 8; bytes += 8, size -= 8) crc = CRC_WORD(crc, word_at(bytes));
    for (; size; bytes++, size--) crc = CRC_BYTE(crc, *bytes);
    return crc;
}

/* Three chains hide the instruction's latency. They read the copy back while it is still in the L1 cache. */
INSTRUCTION static uint32_t copy_crc_chains(uint8_t *to, const uint8_t *from, size_t size, uint32_t crc,
                                            const uint8_t *next) {
    for (; size >= 3 * LANE; to += 3 * LANE, from += 3 * LANE, size -= 3 * LANE) {
        uintptr_t ahead = (uintptr_t)(size > 3 * LANE ? from + 3 * LANE : next);
        uint32_t second = 0, third = 0;
        memcpy(to, from, 3 * LANE);
        for (size_t at = 0; at < LANE; at += 8) {
            if (at % 16 == 0) __builtin_prefetch((const void *)(ahead + 3 * at));
            crc = CRC_WORD(crc, word_at(to + at));
            second = CRC_WORD(second, word_at(to + LANE + at));
            third = CRC_WORD(third, word_at(to + 2 * LANE + at));
        }
        crc = skip_lane(skip_lane(crc) ^ second) ^ third;
    }
    memcpy(to, from, size);
    return extend(crc, to, size);
}
#endif

#if defined(__x86_64__)
#define FOLDING __attribute__((target("sse4.2,avx2,pclmul,vpclmulqdq")))
#define PREFETCH_BYTES 4096

/* Carry-less folding takes the bytes in order, so they go from a register straight to a streaming store. */
FOLDING static uint32_t copy_crc_folding(uint8_t *to, const uint8_t *from, size_t size, uint32_t crc,
                                         const uint8_t *next) {
    size_t head = -(uintptr_t)to & 63;
    if (size < head + 512) return copy_crc_chains(to, from, size, crc, next);
    if (head) crc = copy_crc_chains(to, from, head, crc, next);
    to += head, from += head, size -= head;

    const __m256i factors = _mm256_set_epi64x(fold_high, fold_low, fold_high, fold_low);
    __m256i sums[4];
    for (int lane = 0; lane < 4; lane++) {
        sums[lane] = _mm256_loadu_si256((const __m256i *)from + lane);
        _mm256_stream_si256((__m256i *)to + lane, sums[lane]);
    }
    sums[0] = _mm256_xor_si256(sums[0], _mm256_set_epi64x(0, 0, 0, crc));
    size_t at = 128;
    for (; at + 128 <= size; at += 128) {
        size_t reach = at + PREFETCH_BYTES;
        uintptr_t ahead = reach < size ? (uintptr_t)from + reach : (uintptr_t)next + (reach - size);
        __builtin_prefetch((const void *)ahead);
        __builtin_prefetch((const void *)(ahead + 64));
        for (int lane = 0; lane < 4; lane++) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)(from + at) + lane);
            __m256i low = _mm256_clmulepi64_epi128(sums[lane], factors, 0x00);
            __m256i high = _mm256_clmulepi64_epi128(sums[lane], factors, 0x11);
            _mm256_stream_si256((__m256i *)(to + at) + lane, bytes);
            sums[lane] = _mm256_xor_si256(_mm256_xor_si256(low, bytes), high);
        }
    }
    /* The 128 folded bytes have the same remainder as all the bytes that went into them. */
    uint8_t folded[128];
    for (int lane = 0; lane < 4; lane++) _mm256_storeu_si256((__m256i *)folded + lane, sums[lane]);
    crc = extend(0, folded, sizeof folded);
    return at < size ? copy_crc_chains(to + at, from + at, size - at, crc, next) : crc;
}
#endif

/* Streaming stores are weakly ordered: this makes them visible before a block is published. */
static inline void finish_stores(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

struct method {
    const char *name;
    copy_crc_fn copy;
};

/* Lists the methods that this CPU can run, fastest first, and returns their number: at most three. */
static int usable_methods(struct method *methods) {
    int count = 0;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    if (__builtin_cpu_supports("avx2") && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx >> 10 & 1)
        methods[count++] = (struct method){"vpclmulqdq", copy_crc_folding};
    if (__builtin_cpu_supports("sse4.2")) methods[count++] = (struct method){"sse4.2", copy_crc_chains};
#elif defined(HAS_INSTRUCTION)
    if (getauxval(AT_HWCAP) & HWCAP_CRC32) methods[count++] = (struct method){"armv8", copy_crc_chains};
#endif
    methods[count++] = (struct method){"table", copy_crc_table};
    return count;
}
