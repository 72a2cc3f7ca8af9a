from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offmap import InputError
from offmap.protocol import messages

counts = st.integers(0, 2**53)
ids = st.from_regex(r"[0-9a-f]{16}", fullmatch=True)
sources = st.sampled_from(["model", "agent"])
times = st.floats(0, 1e11, allow_subnormal=False)
excerpts = st.builds(
    messages.Excerpt,
    sources,
    st.text(),
    counts,
    counts,
    st.none() | st.binary(),
    st.lists(st.binary(), max_size=3),
    st.lists(times, max_size=3),
    st.lists(st.lists(st.floats(allow_nan=False, allow_subnormal=False), max_size=3), max_size=3),
)
from_agent = st.one_of(
    st.builds(messages.Step, counts, sources, st.binary()),
    st.builds(messages.Claim, ids, st.just("invalid"), st.text(), times),
    st.builds(messages.Confirm, ids),
    st.just(messages.Idle()),
    st.builds(messages.Restore, excerpts, counts),
    st.builds(messages.Evidence, ids, excerpts),
)
DECODERS = (messages.decode_hello, messages.decode_from_agent, messages.decode_from_service)


@given(from_agent)
def test_messages_survive_the_wire(message):
    assert messages.decode_from_agent(messages.encode(message)) == message


@given(from_agent, st.data())
def test_a_truncated_message_is_refused_and_a_damaged_one_raises_nothing_else(message, data):
    frame = messages.encode(message)
    cut = data.draw(st.integers(0, len(frame) - 1))
    with pytest.raises(InputError):
        messages.decode_from_agent(frame[:cut])
    with suppress(InputError):
        damaged = messages.decode_from_agent(frame[:cut] + data.draw(st.binary(max_size=4)) + frame[cut + 1 :])
        assert isinstance(damaged, messages.FromAgent)


@given(st.binary() | st.text())
def test_noise_is_refused(frame):
    for decode in DECODERS:
        with pytest.raises(InputError):
            decode(frame)


@pytest.mark.parametrize("frame", ['{"x":' + "[" * 100_000, b"\x95\xa4step\x00\xa5model\xc4\x00" + b"\x91" * 100_000])
def test_deep_nesting_is_refused(frame):
    for decode in DECODERS:
        with pytest.raises(InputError):
            decode(frame)


def test_version_1_keeps_its_bytes_and_tolerates_appended_fields():
    assert messages.encode(messages.Step(2, "model", b"ab")) == b"\x94\xa4step\x02\xa5model\xc4\x02ab"
    longer = msgspec.msgpack.encode(["step", 2, "model", b"ab", "from a later release"])
    assert messages.decode_from_agent(longer) == messages.Step(2, "model", b"ab")


@pytest.mark.parametrize("decode", [messages.decode_hello, messages.decode_from_service])
def test_a_newer_version_is_refused_by_name(decode):
    with pytest.raises(InputError, match="speaks protocol version 2, but this offmap speaks 1"):
        decode('{"type": "whatever it is then", "version": 2}')
