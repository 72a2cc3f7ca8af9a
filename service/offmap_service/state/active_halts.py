"""A replica's view of the halts, shadows and swaps in force. It does no I/O.

Invariants:
- Whatever is given to `absorb` can add a halt, but only a copy that is cleared removes one.
- A cleared halt does not come back when an older copy of it arrives.
"""

import time
from collections import OrderedDict
from collections.abc import Callable

from offmap.protocol.halt import FLEET, Halt
from offmap_service.stores.events import Event, Scope, Shadow, Swap, merge

_REMEMBERED_CLEARED = 4096


class ActiveHalts:
    def __init__(self) -> None:
        self.active: dict[str, Halt] = {}
        self.swaps: dict[str, Swap] = {}
        self.on_halt: Callable[[Halt], None] = lambda halt: None
        """Called when a halt comes into force or is cleared."""
        self.on_swap: Callable[[Swap], None] = lambda swap: None
        self._ids_by_agent: dict[str, dict[str, None]] = {}
        self._cleared: OrderedDict[str, Halt] = OrderedDict()
        self._shadows: dict[tuple[Scope, str], Shadow] = {}

    def get(self, halt_id: str) -> Halt | None:
        return self.active.get(halt_id) or self._cleared.get(halt_id)

    def standing(self, agent: str) -> list[Halt]:
        """The halts that hold `agent`: its own in the order of their arrival, then the fleet's."""
        return [self.active[id_] for name in (agent, FLEET) for id_ in self._ids_by_agent.get(name, ())]

    def absorb(self, copy: Halt) -> None:
        halt, was_active = merge(self.get(copy.id), copy), copy.id in self.active
        if halt.active:
            self.active[halt.id] = halt
            self._ids_by_agent.setdefault(halt.agent, {})[halt.id] = None
        else:
            self._retire(halt)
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
        if event.shadow is not None:
            self._shadows[event.shadow.scope, event.shadow.name] = event.shadow
        if event.swap is not None and event.swap != self.swaps.get(event.swap.name):
            self.swaps[event.swap.name] = event.swap
            self.on_swap(event.swap)

    def load_settings(self, settings: list[Event]) -> None:
        self._shadows.clear()
        for event in settings:
            self.apply(event)

    def shadows(self) -> list[Shadow]:
        return [shadow for shadow in self._shadows.values() if shadow.until > time.time()]

    def in_shadow(self, agent: str, model: str) -> bool:
        shadows = self._shadows.get(("agent", agent)), self._shadows.get(("model", model))
        return any(shadow is not None and shadow.until > time.time() for shadow in shadows)
