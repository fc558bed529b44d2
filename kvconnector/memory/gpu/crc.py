"""Arithmetic on CRC32C values, with which the checksums of a block's parts are combined.

A value is a polynomial over GF(2), modulo CRC32C's, with x^0 in bit 31. Leaving out the initial value and the final
inversion, a message's checksum is the XOR of each of its little-endian words, times x^8 for every byte from the start
of that word to the end of the message.
"""

import functools

import numpy as np

from kvconnector.memory.kernel import Checksums, Int64s

POLYNOMIAL = 0x82F63B78
ONE = 1 << 31


def followed_by(values: Checksums, size: int) -> Checksums:
    """Return what each value contributes to a checksum when `size` more bytes follow."""
    rows, parts = table(size), np.ascontiguousarray(values, dtype="<u4").view(np.uint8).reshape(-1, 4)
    product: Checksums = np.bitwise_xor.reduce(rows[np.arange(4), parts], axis=1)
    return product


def weights(sizes: Int64s) -> Checksums:
    """Return x^(8 * size) for each of `sizes`."""
    powers = np.full(len(sizes), ONE, dtype=np.uint32)
    for bit in range(int(sizes.max()).bit_length()):
        chosen = (sizes >> bit & 1).astype(np.bool_)
        powers[chosen] = followed_by(powers[chosen], 1 << bit)
    return powers


@functools.lru_cache(256)
def table(size: int) -> Checksums:
    """Return four rows of 256, which give the product with x^(8 * size) of each byte of a value."""
    factor, square = ONE, ONE >> 8
    for bit in range(size.bit_length()):
        if size >> bit & 1:
            factor = _multiply(factor, square)
        square = _multiply(square, square)
    of_bits = np.array([_multiply(1 << bit, factor) for bit in range(32)], dtype=np.uint32).reshape(4, 1, 8)
    bits = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(np.uint32)
    rows: Checksums = np.bitwise_xor.reduce(of_bits * bits, axis=2)
    return rows


def _multiply(left: int, right: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= right * (left >> bit & 1)
        right = right >> 1 ^ POLYNOMIAL * (right & 1)
    return product
