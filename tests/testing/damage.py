"""Damages the embedded store's files, as bad memory or a bad disk would."""

import numpy as np


def flip_every_page(store):
    files = [*store["dram"].glob("dram/v*/arena"), *store["disk"].glob("disk/v*/segment-*")]
    files = [file for file in files if file.stat().st_size]
    assert files
    for file in files:
        np.memmap(file, dtype=np.uint8, mode="r+")[::4096] += 1
