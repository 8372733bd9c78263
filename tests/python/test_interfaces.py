"""A program written against a release keeps working, so a line of tests/interfaces may never go."""

import pytest

from interfaces import NAMES, current


@pytest.mark.parametrize("name", NAMES)
def test_the_interface_is_as_pinned(name, source_dir, build_dir):
    pinned = set((source_dir / f"tests/interfaces/{name}.txt").read_text().splitlines())
    now = current(name, build_dir / "moeq")
    assert sorted(pinned - now) == [], "this breaks programs that use the last release"
    assert sorted(now - pinned) == [], "pin what is new with `python -m interfaces`"
