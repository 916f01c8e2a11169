"""The bus reader, against the installed Salt's own framing."""

import pytest
import salt.transport.frame
from hypothesis import given, settings
from hypothesis import strategies as st

from _modules._saltutil_compat import Frames


@pytest.mark.parametrize("framer", ["frame_msg", "frame_msg_ipc"])
@settings(max_examples=50)
@given(st.lists(st.binary(max_size=400), min_size=1), st.integers(1, 300))
def test_events_survive_any_chunking(framer, events, size):
    stream = b"".join(map(getattr(salt.transport.frame, framer), events))
    frames, chunks = Frames(), (stream[at : at + size] for at in range(0, len(stream), size))
    assert [event for chunk in chunks for event in frames.feed(chunk)] == events
