"""Finds where a stored chain ends by reading a few of its sections, and taking those between them to be there."""

from collections.abc import Callable, Iterator, Sequence

from kvconnector.keyvalue.packed.chain import Section

_ALL_READ = 4  # of up to this many sections, none is left out
_AT_ONCE = 3

Walk = Callable[[Sequence[Section]], None]


def complete_sections(
    sections: Sequence[Section], walk: Walk, *, last_first: bool = False, doubted: Sequence[int] = ()
) -> Iterator[int]:
    """Yield, as it grows, the number of leading sections that seem to have all their wanted blocks.

    The first and the last section are read, then the numbers in `doubted`, and then ever closer to the first gap.
    `last_first` saves a request where the whole chain is likely to be there.
    """
    count = len(sections)
    later = range(1, count) if count <= _ALL_READ and not last_first else [*doubted, count - 1]
    planned = [later, [0]] if last_first else [[0], later]
    complete, lacking = -1, count
    while lacking - complete > 1:
        spread = [complete + (lacking - complete) * part // (_AT_ONCE + 1) for part in range(1, _AT_ONCE + 1)]
        asked = sorted({number for number in (planned.pop(0) if planned else spread) if complete < number < lacking})
        walk([sections[number] for number in asked])
        for number in asked:
            if not sections[number].is_complete():
                lacking = number
                if number not in doubted and sections[number].found():  # the chain ends within this section
                    complete = number - 1
                break
            complete = number
        yield complete + 1
