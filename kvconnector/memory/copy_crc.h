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
#define SHORT_LANE 256

typedef uint32_t skip_table[4][256]; /* advances a register over a fixed number of zero bytes */

/* How to hide the latency of memory. What is fastest on Intel's Ice Lake costs AMD's Zen 3 a quarter of its speed. */
static struct tuning {
    int tile_blocks;        /* blocks that are copied one tensor at a time, since a tensor's pieces share page tables */
    int first_lines;        /* cache lines of a later piece's source to prefetch */
    unsigned early_bytes;   /* bytes to prefetch two pages ahead, since the CPU's prefetcher stops at a page's end */
    int warms_destinations; /* touches a page before storing to it, which on Intel delays the streaming store */
} tuning = {.tile_blocks = 1, .warms_destinations = 1};

static uint32_t byte_table[256];
static skip_table over_lane, over_short_lane;
static uint64_t fold_factors[8]; /* for the low and the high half of each 128 bits of a vector */

/* Multiplies by x^bits modulo the polynomial. Bit 31 is the coefficient of x^0. */
static uint32_t advance(uint32_t value, unsigned bits) {
    while (bits--) value = (value >> 1) ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

static void make_skip_table(skip_table table, unsigned bytes) {
    for (int bit = 0; bit < 32; bit++) {
        uint32_t advanced = advance(1u << bit, 8 * bytes);
        for (int byte = 0; byte < 256; byte++)
            if (byte >> (bit % 8) & 1) table[bit / 8][byte] ^= advanced;
    }
}

static void make_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) byte_table[byte] = advance(byte, 8);
    make_skip_table(over_lane, LANE);
    make_skip_table(over_short_lane, SHORT_LANE);
    /* A fold moves 128 bits forward by 1024. A product of reflected values gains x^33 in the wider register. */
    for (int half = 0; half < 8; half++) fold_factors[half] = advance(1u << 31, 1024 + (half % 2 ? 0 : 64) - 33);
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

static inline uint32_t skip(skip_table table, uint32_t crc) {
    return table[0][crc & 255] ^ table[1][crc >> 8 & 255] ^ table[2][crc >> 16 & 255] ^ table[3][crc >> 24];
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
        crc = skip(over_lane, skip(over_lane, crc) ^ second) ^ third;
    }
    memcpy(to, from, size);
    return extend(crc, to, size);
}
#endif

#if defined(__x86_64__)
#define PAGE_BYTES 4096

/* Streams four adjacent lanes, a cache line of each in turn. A streaming store cannot be read back cheaply, so each
 * line is checksummed from a copy on the stack. `ahead` is the start of as many bytes to prefetch. */
INSTRUCTION static inline uint32_t stream_lanes(uint8_t *to, const uint8_t *from, size_t length, skip_table table,
                                                uint32_t crc, uintptr_t ahead) {
    uint32_t sums[4] = {crc, 0, 0, 0};
    for (size_t at = 0; at < length; at += 64) {
#pragma GCC unroll 4
        for (size_t lane = 0; lane < 4; lane++) {
            __m128i line[4];
            __builtin_prefetch((const void *)(ahead + 4 * at + 64 * lane));
#pragma GCC unroll 4
            for (int part = 0; part < 4; part++) {
                __m128i bytes = _mm_loadu_si128((const __m128i *)(from + lane * length + at) + part);
                __asm__("" : "+x"(bytes)); /* or the compiler may read the source twice */
                _mm_stream_si128((__m128i *)(to + lane * length + at) + part, line[part] = bytes);
            }
            __asm__("" : "+m"(line)); /* loading the words is faster than extracting them from the registers */
#pragma GCC unroll 8
            for (int word = 0; word < 8; word++) sums[lane] = CRC_WORD(sums[lane], word_at((uint8_t *)line + 8 * word));
        }
    }
    return skip(table, skip(table, skip(table, sums[0]) ^ sums[1]) ^ sums[2]) ^ sums[3];
}

INSTRUCTION static uint32_t copy_crc_lanes(uint8_t *to, const uint8_t *from, size_t size, uint32_t crc,
                                           const uint8_t *next) {
    size_t at = -(uintptr_t)to & 63;
    if (size < at + 4 * SHORT_LANE) return copy_crc_chains(to, from, size, crc, next);
    if (at) crc = copy_crc_chains(to, from, at, crc, next);
    for (; at + 4 * LANE <= size; at += 4 * LANE) {
        const uint8_t *ahead = at + 4 * LANE < size ? from + at + 4 * LANE : next;
        crc = stream_lanes(to + at, from + at, LANE, over_lane, crc, (uintptr_t)ahead);
    }
    for (uintptr_t ahead = (uintptr_t)next - at; at + 4 * SHORT_LANE <= size; at += 4 * SHORT_LANE)
        crc = stream_lanes(to + at, from + at, SHORT_LANE, over_short_lane, crc, ahead + at);
    return at < size ? copy_crc_chains(to + at, from + at, size - at, crc, next) : crc;
}

#define NAME copy_crc_folding
#define TARGET "sse4.2,avx2,pclmul,vpclmulqdq"
#define VECTOR __m256i
#define LOAD _mm256_loadu_si256
#define STREAM _mm256_stream_si256
#define MULTIPLY _mm256_clmulepi64_epi128
#include "fold.h"

#define NAME copy_crc_wide_folding
#define TARGET "sse4.2,avx512f,pclmul,vpclmulqdq"
#define VECTOR __m512i
#define LOAD _mm512_loadu_si512
#define STREAM _mm512_stream_si512
#define MULTIPLY _mm512_clmulepi64_epi128
#include "fold.h"
#endif

/* Streaming stores are weakly ordered: this makes them visible before a block is published. */
static inline void finish_stores(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

static void choose_tuning(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("intel")) tuning = (struct tuning){.tile_blocks = 128, .first_lines = 4, .early_bytes = 512};
#endif
}

struct method {
    const char *name;
    copy_crc_fn copy;
};

/* Lists the methods that this CPU can run, fastest first, and returns their number: at most four. */
static int usable_methods(struct method *methods) {
    int count = 0;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    if (__builtin_cpu_supports("avx2") && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx >> 10 & 1) {
        if (__builtin_cpu_supports("avx512f")) methods[count++] = (struct method){"avx512", copy_crc_wide_folding};
        methods[count++] = (struct method){"vpclmulqdq", copy_crc_folding};
    }
    if (__builtin_cpu_supports("sse4.2")) methods[count++] = (struct method){"sse4.2", copy_crc_lanes};
#elif defined(HAS_INSTRUCTION)
    if (getauxval(AT_HWCAP) & HWCAP_CRC32) methods[count++] = (struct method){"armv8", copy_crc_chains};
#endif
    methods[count++] = (struct method){"table", copy_crc_table};
    return count;
}
