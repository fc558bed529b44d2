"""The Triton kernel that gathers or scatters all layers of a chunk of blocks, and computes each block's CRC32C."""

import functools

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvconnector.memory.gpu import crc, fragments
from kvconnector.memory.gpu.driver import Binary

_POLYNOMIAL = tl.constexpr(crc.POLYNOMIAL)
_ROWS, _COLUMNS = tl.constexpr(fragments.ROWS), tl.constexpr(fragments.COLUMNS)
_WARPS = 4


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    product = left ^ left
    for _ in range(32):
        product ^= (left >> 31) * right
        left <<= 1
        right = (right >> 1) ^ ((right & 1) * _POLYNOMIAL)
    return product


@triton.jit
def _at(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def move(
    tables: tl.int64,
    first_fragment: tl.int64,
    fragment_count: tl.int64,
    block_ids: tl.int64,
    crcs: tl.int64,
    objects: tl.int64,
    object_stride: tl.int64,
    steps: tl.int64,
    unit: tl.constexpr,
    scatters: tl.constexpr,
) -> None:
    """Move some fragments of one block, and XOR their share of its checksum into `crcs`. See `fragments.Plan`.

    The grid is (fragments / ROWS, blocks). Addresses are passed as integers, since ring.h launches the kernel.
    """
    block = tl.program_id(1).to(tl.int64)
    rows, columns = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, _COLUMNS)
    fragment, is_there = _at(first_fragment, tl.int64) + 5 * rows, rows < fragment_count
    in_cache = tl.load(fragment, is_there, 0) + tl.load(fragment + 1, is_there, 0) * tl.load(
        _at(block_ids, tl.int64) + block
    )
    in_object = objects + block * object_stride + tl.load(fragment + 2, is_there, 0)
    word: tl.constexpr = tl.uint32 if unit == 4 else tl.uint8
    source = _at(in_object if scatters else in_cache, word)[:, None]
    target = _at(in_cache if scatters else in_object, word)[:, None]

    # All fragments end in the last column of the last step. A short one starts with zeros, which change no checksum.
    position = (tl.load(fragment + 3, is_there, 0) - steps * _COLUMNS).to(tl.int32)[:, None] + columns[None, :]
    table, sums = _at(tables, tl.uint32), tl.zeros((_ROWS, _COLUMNS), tl.uint32)
    left = steps.to(tl.int32)
    while left > 0:
        words = tl.load(source + position, position >= 0, 0)
        tl.store(target + position, words, position >= 0)
        earlier, sums = sums, words.to(tl.uint32)
        for byte in tl.static_range(4):
            sums ^= tl.load(table + 256 * byte + ((earlier >> (8 * byte)) & 255).to(tl.int32))
        position += _COLUMNS
        left -= 1

    column_weights = tl.broadcast_to(tl.load(table + 1024 + columns)[None, :], (_ROWS, _COLUMNS))
    of_fragments = tl.xor_sum(_multiply(sums, column_weights), 1)
    share = tl.xor_sum(_multiply(of_fragments, tl.load(fragment + 4, is_there, 0).to(tl.uint32)), 0)
    tl.atomic_xor(_at(crcs, tl.uint32) + block, share, sem="relaxed")


@functools.cache
def compile_for(target: tuple[str, int | str, int], unit: int, scatters: bool) -> Binary:
    """Compile `move` for a Triton backend, architecture and warp size. This needs neither a GPU nor a C compiler."""
    constants = {"unit": unit, "scatters": scatters}
    signature = {name: "constexpr" if name in constants else "i64" for name in move.arg_names}
    options = {"num_warps": _WARPS, "enable_fp_fusion": False}  # there are no floats, but Triton warns if it is not set
    compiled = triton.compile(ASTSource(move, signature, constants), GPUTarget(*target), options)
    facts = compiled.metadata
    if getattr(facts, "global_scratch_size", 0) or getattr(facts, "profile_scratch_size", 0):
        raise RuntimeError("Triton made a kernel that needs scratch memory, as it does when it instruments kernels")
    return Binary(compiled.kernel, facts.name, facts.num_warps * target[2], facts.shared)
