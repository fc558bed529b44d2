def methods() -> tuple[str, ...]: ...
def move(
    method: int,
    scatter: bool,
    regions: int,
    region_count: int,
    blocks: int,
    objects: int,
    crcs: int,
    faults: int,
    count: int,
    /,
) -> None: ...
def raise_shield() -> int: ...
def lower_shield() -> int: ...
