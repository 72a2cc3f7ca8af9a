"""A pretrained encoder that encodes each frame once. The drill scores the same frames again with every joint fault."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Spaces
from offmap_models.scores.graph_io import Engine, observation_input

_MOST_BYTES = 128 << 20
_NO_CAMERAS_TURN = -1


class KnownFramesEngine:
    """Wraps the engine of a `PretrainedFeatures` model, whose state says which camera is encoded in a step."""

    def __init__(self, engine: Engine, spaces: Spaces) -> None:
        self._engine, self.name, self.layout = engine, engine.name, engine.layout
        keys = enumerate(spaces.observations.values())
        self._images = [observation_input(index) for index, key in keys if key.kind == "image"]
        self._outputs = ["next_state", *self.layout.extras]
        self._most = _MOST_BYTES // sum(4 * int(np.prod(shape)) for shape in self.layout.extras.values())
        self._known: OrderedDict[bytes, dict[str, Array]] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]:
        turns = np.where(inputs["first"][:, None], np.float32(0), inputs["state"])
        digests = {row: self._digest(turns, inputs, row) for row in np.flatnonzero(turns < len(self._images)).tolist()}
        with self._lock:
            # Row 0 is always encoded, since the graph then ignores the state.
            known = {
                row: self._known[each]
                for row, each in digests.items()
                if each in self._known and not inputs["first"][row]
            }
        turns[list(known)] = _NO_CAMERAS_TURN
        names = list(dict.fromkeys([*outputs, *self._outputs]))
        results = dict(zip(names, self._engine.run(names, inputs | {"state": turns}), strict=True))
        with self._lock:
            for row, digest in digests.items():
                if row in known:
                    for name, values in known[row].items():
                        results[name][row] = values
                else:
                    self._known[digest] = {name: results[name][row].copy() for name in self._outputs}
            while len(self._known) > self._most:
                self._known.popitem(last=False)
        return [results[name] for name in outputs]

    def _digest(self, turns: Array, inputs: dict[str, Array], row: int) -> bytes:
        digest = hashlib.sha256(turns[row].tobytes())
        for name in self._images:
            digest.update(inputs[name][row].tobytes())
        return digest.digest()
