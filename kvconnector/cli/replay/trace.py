"""Turns a trace's lines into the chain of blocks of each request, in the order of their arrival."""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvconnector.cli.replay import records, sessions
from kvconnector.cli.replay.json_items import over_limit
from kvconnector.cli.replay.records import Record
from kvconnector.keys.prefix import MAX_TOKENS

Chain = list[bytes]
"""The keys of a request's full blocks. Each key identifies the whole prefix up to its block."""

MAX_BLOCKS = 1 << 25
MAX_DISTINCT_BLOCKS = 1 << 23
CONVERSATIONS = 256


class Format(str, enum.Enum):
    """What the line of a session's later turn holds: its whole prompt, or what it adds. The names are Dynamo's."""

    WHOLE = "mooncake"
    DELTA = "mooncake-delta"


@dataclass(frozen=True)
class Trace:
    """The chain of each request that has a full block, and sentences on how the file was understood.

    The first `prompt_blocks[n]` blocks of `chains[n]` are its prompt's, and any others were generated.
    """

    chains: list[Chain]
    prompt_blocks: list[int]
    block_tokens: int
    distinct_blocks: int
    notes: list[str]


def read(
    path: Path,
    block_tokens: int | None = None,
    form: Format | None = None,
    model: str | None = None,
    conversations: int = CONVERSATIONS,
    advance: Callable[[float], None] = lambda _: None,
) -> Trace:
    """Read the trace in `path`, and tell `advance` of the bytes read.

    `block_tokens` and `form` are None to go by what the file shows. Chats need a `model`, and so many `conversations`
    of a ShareGPT file go on at once. Raises `ValueError` if the file cannot be read, is ambiguous, is beyond a limit or
    has no full block.
    """
    reader = records.Reader(path, block_tokens, model, advance)
    requests = _requests(path, reader)
    notes = list(reader.notes())
    if any(record.is_turn for record in requests):
        requests = list(sessions.interleaved(requests, conversations))
        notes.append(
            f"Each answer was taken to end a request, with up to {conversations:,} conversations taking turns at "
            "random. To change that number, set --conversations."
        )
    size = requests[0].block_tokens
    if form is None and (turns := list(sessions.later_turns(requests))):
        form = _format(path, turns)
        holds = "its whole prompt" if form is Format.WHOLE else "what it adds to its session"
        notes.append(f"Each turn was taken to hold {holds}. If that is not so, set --trace-format.")
    if (times := sessions.arrival_times(requests)) and times != sorted(times):
        requests = [requests[place] for place in sorted(range(len(times)), key=times.__getitem__)]
        notes.append("The requests were served in the order of their timestamps, which is not that of the file.")
    elif not times and any(record.time is not None for record in requests):
        notes.append("The requests were served in file order, since some have no timestamp.")
    prompts = _accumulated(path, requests) if form is Format.DELTA else map(_full_blocks, requests)
    chains, prompt_blocks, distinct = _chains(path, zip(prompts, (each.output_ids for each in requests), strict=True))
    if not chains:
        raise ValueError(f"{str(path)!r} has no request with a full block of {size} tokens: see --block-tokens")
    return Trace(chains, prompt_blocks, size, distinct, notes)


def _requests(path: Path, reader: records.Reader) -> list[Record]:
    requests: list[Record] = []
    blocks = 0
    for record in reader:
        requests.append(record)
        if record.block_tokens != (size := requests[0].block_tokens):
            raise ValueError(
                f"line {record.line} of {str(path)!r} has blocks of {record.block_tokens} tokens, and the lines before "
                f"it of {size}: replay them apart"
            )
        if (blocks := blocks + record.tokens // size + len(record.output_ids)) > MAX_BLOCKS:
            raise over_limit(path, f"{MAX_BLOCKS:,} blocks")
    if not requests:
        raise ValueError(f"{str(path)!r} has no request")
    return requests


def _format(path: Path, turns: list[tuple[Record, Record]]) -> Format:
    """Tell the two formats apart, which use the same fields. AIPerf means one by them, and Dynamo takes either."""
    repeating = sum(sessions.repeats(*pair) is True for pair in turns)
    fresh = [turn for before, turn in turns if sessions.repeats(before, turn) is False]
    if not repeating and any(before.is_from_aiperf for before, _ in turns):
        return Format.DELTA
    if not fresh or repeating > len(fresh):
        return Format.WHOLE
    raise ValueError(
        f"line {fresh[0].line} of {str(path)!r} does not begin as its session's previous turn does: pass "
        "--trace-format mooncake-delta if a turn holds only what it adds, as in AIPerf, or mooncake if it holds its "
        "whole prompt"
    )


def _full_blocks(record: Record) -> Sequence[int]:
    return record.ids[: record.tokens // record.block_tokens]


def _accumulated(path: Path, requests: list[Record]) -> Iterator[Sequence[int]]:
    last_turns = {record.session: record for record in requests}
    conversations: dict[int | None, sessions.Conversation] = {}
    blocks = 0
    for record in requests:
        conversation = conversations.pop(record.session, None) or sessions.Conversation(record.block_tokens)
        if (tokens := conversation.length_with(record)) > MAX_TOKENS:
            raise ValueError(f"line {record.line} of {str(path)!r} takes its session over {MAX_TOKENS:,} tokens")
        if (blocks := blocks + tokens // record.block_tokens) > MAX_BLOCKS:
            raise over_limit(path, f"{MAX_BLOCKS:,} blocks")
        conversation.add(record)
        if record.session is not None and record is not last_turns[record.session]:
            conversations[record.session] = conversation
        yield conversation.ids


def _chains(path: Path, requests: Iterable[tuple[Sequence[int], Sequence[int]]]) -> tuple[list[Chain], list[int], int]:
    """Name each block by its id and the block before it, so that ids which cover only one block's tokens work too."""
    names: dict[int, bytes] = {}
    chains, prompt_blocks = [], []
    for prompt, output in requests:
        if not prompt:
            continue
        chain, parent = [], 0
        for block in (*prompt, *output):
            if (name := names.get(key := parent << 64 | block)) is None:
                if len(names) == MAX_DISTINCT_BLOCKS:
                    raise over_limit(path, f"{MAX_DISTINCT_BLOCKS:,} different blocks")
                name = names[key] = len(names).to_bytes(8, "little")
            chain.append(name)
            parent = int.from_bytes(name, "little") + 1
        chains.append(chain)
        prompt_blocks.append(len(prompt))
    return chains, prompt_blocks, len(names)
