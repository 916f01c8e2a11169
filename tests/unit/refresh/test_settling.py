"""Grains that read the pillar, and a pillar that is compiled from them."""

import itertools
from unittest import mock

import pytest

from _modules._saltutil_grains import GrainsPillarLoop, Reading


def settled(read, compile_from, held):
    """Return the last reading, the number of compiles and the number of reads."""
    read = mock.Mock(side_effect=read)
    loop = GrainsPillarLoop(read, held)
    compiles = 1
    while loop.needs_another_compile(compile_from(loop.reading.grains)):
        compiles += 1
    return loop.reading, compiles, read.call_count


def zone(pillar):
    return Reading({"zone": pillar.get("zone")}, reads_pillar=True)


def test_grains_that_read_no_pillar_are_read_once():
    assert settled(lambda pillar: Reading({}), lambda grains: {"a": 2}, {"a": 1})[1:] == (1, 1)


@pytest.mark.parametrize(
    ("pillar", "grain", "compiles", "reads"),
    [
        ({"zone": "a"}, "a", 1, 1),
        ({"zone": "a", "other": 1}, "a", 1, 2),
        ({"zone": "b"}, "b", 2, 3),
        ({"_errors": ["broken"]}, "a", 1, 3),
    ],
)
def test_what_settling_costs(pillar, grain, compiles, reads):
    reading, *cost = settled(zone, lambda grains: pillar, {"zone": "a"})
    assert (reading.grains, reading.fault, cost) == ({"zone": grain}, None, [compiles, reads])


def test_settling_gives_up_and_names_no_value():
    reading, compiles, _ = settled(zone, lambda grains: {"zone": f"{grains['zone']}s3cret"}, {})
    assert compiles == 4 and "do not settle" in reading.fault.text
    assert "s3cret" not in reading.fault.text


def test_a_clock_beside_a_token_is_no_circle():
    ticks = itertools.count()

    def read(pillar):
        return Reading({"zone": pillar["zone"], "now": next(ticks)}, reads_pillar=True)

    reading, compiles, _ = settled(
        read, lambda _: {"zone": "a", "token": next(ticks)}, {"zone": "a"}
    )
    assert (reading.fault, compiles) == (None, 1)
