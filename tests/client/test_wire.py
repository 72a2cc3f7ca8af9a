from contextlib import suppress
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from offmap import InputError
from offmap.client.latch import Latch
from offmap.protocol import messages
from offmap.protocol.halt import Halt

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
messages = st.one_of(
    st.builds(messages.Step, counts, sources, st.binary()),
    st.builds(messages.Claim, ids, st.just("invalid"), st.text(), times),
    st.builds(messages.Confirm, ids),
    st.builds(messages.Restore, excerpts, counts),
    st.builds(messages.Evidence, ids, excerpts),
)
DECODERS = (messages.decode_hello, messages.decode_from_agent, messages.decode_from_service)


@given(messages)
def test_messages_survive_the_wire(message):
    assert messages.decode_from_agent(messages.encode(message)) == message


@given(messages, st.data())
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


class LatchMachine(RuleBasedStateMachine):
    names = st.sampled_from("abc")

    def __init__(self):
        super().__init__()
        self.latch = Latch(self.count)
        self.standing, self.held, self.holds, self.told, self.claims = set(), False, 0, 0, 0

    def count(self):
        self.told += 1

    @rule(name=names, active=st.booleans())
    def learn(self, name, active):
        self.latch.learn(replace(Halt(id=name, agent="a", cause="operator", reason="r", by="b"), active=active))
        self.standing = self.standing | {name} if active else self.standing - {name}
        self.holds, self.held = self.holds + (not self.held), True

    @rule()
    def reset(self):
        assert self.latch.rearm() == (not self.standing)
        if not self.standing:
            self.held, self.claims = False, 0

    @rule(stopped=st.booleans())
    def stop(self, stopped):
        if self.latch.claim():
            self.claims += 1
            self.latch.attend(stopped)
            assert self.latch.confirmed == stopped
        assert self.claims == self.held

    @invariant()
    def agrees(self):
        assert (self.latch.held is not None) == self.held and self.told == self.holds
        assert {halt.id for halt in self.latch.standing()} == self.standing
        assert self.latch.wait_until_cleared(0) == (not self.standing)
        assert self.claims or not self.latch.confirmed


TestLatch = LatchMachine.TestCase
