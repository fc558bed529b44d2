from pathlib import Path

from tests.surface import surface


def test_the_public_surface_is_the_one_that_was_promised():
    """A line of surface.txt never goes, and changes only to gain a parameter with a default. A new one is for good."""
    promised, offered = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert not promised - offered, "a released name is gone or has changed"
    assert not offered - promised, "hide these, or promise them: python -m tests.surface > tests/surface.txt"
