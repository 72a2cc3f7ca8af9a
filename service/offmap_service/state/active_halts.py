"""A replica's view of the halts, shadows and swaps in force. It does no I/O.

Invariants:
- Whatever is given to `absorb` can add a halt, but only a copy that is cleared removes one.
- A cleared halt does not come back when an older copy of it arrives.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection

from offmap.protocol.halt import FLEET, Halt
from offmap_service.stores.events import Event, Shadow, Swap, merge

_REMEMBERED_CLEARED = 4096


class ActiveHalts:
    def __init__(self) -> None:
        self.active: dict[str, Halt] = {}
        self.swaps: dict[str, Swap] = {}
        self.on_halt: Callable[[Halt], None] = lambda halt: None
        """Called when a halt comes into force or is cleared."""
        self.on_change: Callable[[Halt], None] = lambda halt: None
        """Called when anything about a halt changes."""
        self.on_agent_event: Callable[[Event], None] = lambda event: None
        self.settings: dict[str, Event] = {}
        """The latest event of each swap, and of each shadow mode that an operator has set."""
        self.revision = 0
        self.on_swap: Callable[[Swap], object] = lambda swap: None
        self._ids_by_agent: dict[str, dict[str, None]] = {}
        self._cleared: OrderedDict[str, Halt] = OrderedDict()

    def get(self, halt_id: str) -> Halt | None:
        return self.active.get(halt_id) or self._cleared.get(halt_id)

    def standing(self, agent: str) -> list[Halt]:
        """The halts that hold `agent`: its own in the order of their arrival, then the fleet's."""
        return [self.active[id_] for name in (agent, FLEET) for id_ in self._ids_by_agent.get(name, ())]

    def of_fleet(self) -> list[Halt]:
        return [self.active[id_] for id_ in self._ids_by_agent.get(FLEET, ())]

    def ids_of(self, agent: str) -> Collection[str]:
        return self._ids_by_agent.get(agent, ())

    def absorb(self, copy: Halt) -> None:
        known, was_active = self.get(copy.id), copy.id in self.active
        if (halt := merge(known, copy)) is known:
            return
        if halt.active:
            self.active[halt.id] = halt
            self._ids_by_agent.setdefault(halt.agent, {})[halt.id] = None
        else:
            self._retire(halt)
        self.revision += 1
        self.on_change(halt)
        if halt.active != was_active:
            self.on_halt(halt)

    def _retire(self, halt: Halt) -> None:
        if self.active.pop(halt.id, None):
            del self._ids_by_agent[halt.agent][halt.id]
            if not self._ids_by_agent[halt.agent]:
                del self._ids_by_agent[halt.agent]
        self._cleared[halt.id] = halt
        if len(self._cleared) > _REMEMBERED_CLEARED:
            self._cleared.popitem(last=False)

    def apply(self, event: Event) -> None:
        if event.halt is not None:
            self.absorb(event.halt)
        if event.setting:
            self.settings[event.setting] = event
        if event.agent:
            self.on_agent_event(event)
        if event.swap is not None and event.swap != self.swaps.get(event.swap.name):
            self.swaps[event.swap.name] = event.swap
            self.on_swap(event.swap)

    def load_settings(self, settings: list[Event]) -> None:
        self.settings.clear()
        for event in settings:
            self.apply(event)

    def shadows(self) -> list[Shadow]:
        return [event.shadow for event in self.settings.values() if event.shadow and event.shadow.lasts(time.time())]

    def in_shadow(self, agent: str, model: str) -> bool:
        if not self.settings:
            return False
        events = self.settings.get(f"shadow:agent:{agent}"), self.settings.get(f"shadow:model:{model}")
        return any(event and event.shadow and event.shadow.lasts(time.time()) for event in events)
