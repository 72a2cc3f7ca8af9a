"""The latch against an independent account of what must stop an agent, on a clock that the test moves."""

from copy import copy
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from offmap.client.latch import Change, Latch, Stop
from offmap.client.options import Options
from offmap.protocol.halt import Halt

TIMEOUT = 4
delays = st.sampled_from([0, 1, 2, 3, 5, 8])


class Agent(RuleBasedStateMachine):
    @initialize(max_gap=st.sampled_from([None, 2, 7]), continues=st.booleans(), remembered=st.booleans())
    def start(self, max_gap, continues, remembered):
        options = Options(
            agent="a", timeout=TIMEOUT, max_gap=max_gap, on_unreachable="continue" if continues else "halt"
        )
        halts = [Halt(agent="a", cause="novelty", reason="r", by="b")] * remembered
        self.latch = Latch(options, lambda: "no answer", halts)
        self.latch.open(0)
        self.max_gap, self.continues, self.now = max_gap, continues, 0
        self.must_stop = remembered
        self.active_at = None
        self.deadlines = {}
        self.late = []
        self.raised = {halt.id for halt in halts}
        self.stops_ended = 0
        self.passed_on = self.visible()
        self.send(0)

    def visible(self):
        return dict(self.latch.standing), self.latch.in_episode

    def stop(self):
        self.must_stop, self.active_at = True, None

    @rule(seconds=delays)
    def pause(self, seconds):
        """No thread runs meanwhile, as under SIGSTOP."""
        self.now += seconds
        missed = self.active_at is not None and self.max_gap and self.now - self.active_at > self.max_gap
        if any(self.now > deadline for deadline in self.deadlines.values()):
            self.late, self.deadlines = [*self.late, *self.deadlines], {}
            missed = missed or not self.continues
        if missed:
            assert self.must_stop or self.latch.next_deadline(self.now - seconds) < self.now
            self.stop()

    @rule(delay=delays)
    def act(self, delay):
        self.pause(delay)
        assert self.latch.check(self.now) == (not self.must_stop)

    @rule(delay=delays)
    def send(self, delay):
        self.pause(delay)
        self.deadlines[self.latch.send(0, self.now, awaited=True)] = self.now + TIMEOUT
        self.active_at = None if self.must_stop else self.now

    @rule(delay=delays)
    def wait(self, delay):
        self.pause(delay)
        self.latch.wait(self.now)
        self.active_at = None if self.active_at is None else self.now

    @rule(delay=delays)
    def rest(self, delay):
        self.pause(delay)
        self.latch.rest(self.now)
        self.active_at = None

    @precondition(lambda self: self.deadlines)
    @rule()
    def answer(self):
        ticket = min(self.deadlines)
        del self.deadlines[ticket]
        assert self.latch.answer(ticket, self.now)

    @precondition(lambda self: self.late)
    @rule()
    def answer_late(self):
        assert not self.latch.answer(self.late.pop(0), self.now)

    @rule()
    def order_a_halt(self):
        halt = Halt(agent="a", cause="operator", reason="r", by="b")
        self.latch.learn(halt, self.now)
        self.raised.add(halt.id)
        self.stop()

    @precondition(lambda self: self.latch.standing)
    @rule(data=st.data())
    def clear(self, data):
        halts = list(self.latch.standing.values())
        halt = halts[data.draw(st.integers(0, len(halts) - 1))]
        assert halt.id != self.latch.silence_id, "a later halt would count as cleared"
        self.latch.learn(replace(halt, active=False), self.now)
        self.raised.discard(halt.id)

    @rule(outcome=st.sampled_from([None, Stop.CONFIRMED, Stop.FAILED, Stop.DUE]))
    def run_on_halt(self, outcome):
        """It is left running, returns, raises or is interrupted."""
        self.latch.check(self.now)
        running = self.latch.stop is Stop.RUNNING
        began = self.latch.begin_stop()
        assert began == (self.must_stop and not running and not self.stops_ended)
        if outcome and (began or running):
            self.latch.end_stop(outcome)
            self.stops_ended += outcome is not Stop.DUE

    @rule(delay=delays)
    def reset(self, delay):
        self.pause(delay)
        if self.latch.rearm(self.now):
            assert not self.raised and self.stops_ended == self.must_stop
            self.must_stop, self.stops_ended = False, 0
        else:
            assert self.latch.standing or not self.stops_ended

    @precondition(lambda self: self.must_stop)
    @rule()
    def recover(self):
        """Without this shortcut, most runs would spend their steps halted."""
        self.run_on_halt(Stop.CONFIRMED)
        for halt in list(self.latch.standing.values()):
            self.latch.learn(replace(halt, active=False), self.now)
        self.raised.clear()
        self.reset(0)
        assert not self.must_stop
        self.send(0)

    @invariant()
    def may_act_only_if_nothing_forbids_it(self):
        # On a copy, so that the next event is still the first to meet a missed deadline.
        latch = copy(self.latch)
        latch.standing, latch.awaited, latch.changes = map(copy, (latch.standing, latch.awaited, latch.changes))
        assert latch.check(self.now) == (not self.must_stop)

    @invariant()
    def no_halt_is_lost_and_every_change_is_announced(self):
        assert self.raised <= self.latch.standing.keys()
        self.raised |= self.latch.standing.keys()
        (halts, in_episode), changes = self.visible(), self.latch.changes
        assert halts == self.passed_on[0] or Change.HALTS in changes
        assert in_episode == self.passed_on[1] or Change.EPISODE in changes
        self.passed_on = self.visible()
        changes.clear()


TestNoActionAfterAHaltOrAMissedDeadline = Agent.TestCase
TestNoActionAfterAHaltOrAMissedDeadline.settings = settings(max_examples=150, stateful_step_count=30)
