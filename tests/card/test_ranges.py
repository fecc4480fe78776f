"""The set of unknown addresses, against a plain set of numbers."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.ranges import Ranges

SPANS = st.builds(ByteRange, st.integers(0, 20), st.integers(1, 8))


@given(st.lists(st.tuples(st.booleans(), SPANS, SPANS), max_size=12))
def test_it_acts_as_a_set(steps):
    ranges, numbers = Ranges(), set()
    for adds, span, asked in steps:
        (ranges.add if adds else ranges.remove)(span)
        (numbers.update if adds else numbers.difference_update)(range(span.address, span.end))
        others = {*range(asked.address, asked.end)}
        assert (bool(ranges), ranges.meets(asked)) == (bool(numbers), bool(numbers & others))
        assert ranges.lies_within(asked) == (numbers <= others)
