"""The one scorer behind live monitoring, replay, calibration and the benchmarks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.scores.bound import EXCESS
from offmap_models.scores.features import features, vector_keys
from offmap_models.scores.graph_io import SIDES, Engine, observation_input, picture_output
from offmap_models.scores.image import PATCHES
from offmap_models.scores.latent import graph_specs
from offmap_models.scores.source import Diagnosing, Fit, Outputs, ScoreSource, Traceable, Traces
from offmap_models.scores.sources import load_sources


class Scored(NamedTuple):
    states: Array
    scores: Array
    prediction: Outputs


class Scorer:
    """The graph's scores, then each source's. A state is [the model's, the last features, each source's]."""

    def __init__(self, engine: Engine, spaces: Spaces, fits: Mapping[str, Fit] | None = None) -> None:
        self.engine, layout = engine, engine.layout
        self._inputs = {observation_input(i): name for i, name in enumerate(spaces.observations)}
        self._index = {name: i for i, name in enumerate(spaces.observations)}
        self._keys = vector_keys(spaces)
        sides = [side for side in SIDES if self._keys and all(self._decodes(side, key) for key in self._keys)]
        self._decoded = {side: [picture_output(side, self._index[key]) for key in self._keys] for side in sides}
        self._maps = dict(
            zip((PATCHES + name for name in layout.patch_maps), _slices(layout.patch_maps.values()), strict=True)
        )
        self._outputs = ["next_state", "scores", "action_code", *layout.extras, *(["patches"] if self._maps else [])]
        self._outputs += [output for outputs in self._decoded.values() for output in outputs]
        self._bounded = [layout.score_names.index(n) for n in ("kl", "kl_bound") if "kl_bound" in layout.score_names]
        # Without a calibration, the features' errors are in the environment's units.
        self.fits = dict(fits or ({"vector": {side: np.ones(1) for side in sides}} if sides else {}))
        self.sources = load_sources(spaces, self.fits)
        width = sum(spaces.observations[key].width for key in self._keys)
        sizes = [layout.state_size, width, *(source.state_size for source in self.sources.values())]
        self.model_state_size, self.state_size = layout.state_size, sum(sizes)
        _, self._previous, *places = _slices(sizes)
        self._places: dict[ScoreSource, slice] = dict(zip(self.sources.values(), places, strict=True))
        images = [name for name, key in spaces.observations.items() if key.kind == "image"]
        self.specs = graph_specs(layout.score_names, images) + sum((source.specs for source in self._places), ())
        self.names = tuple(spec.name for spec in self.specs)
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"two scores are named {twice[0]}: give the model's own score another name")
        self._owners = {
            spec.name: (source, i) for source in self._places for i, spec in enumerate(source.specs) if not spec.general
        }

    def _decodes(self, side: str, key: str) -> bool:
        return picture_output(side, self._index[key]) in self.engine.layout.outputs

    def _feed(self, states: Array, steps: Steps, first: Array) -> dict[str, Array]:
        observation = steps["observation"]
        arrays = {"state": states[:, : self.model_state_size], "first": first, "action": steps["action"]}
        arrays |= {name: observation[key] for name, key in self._inputs.items()}
        if "h" in (steps.dtype.names or ()):
            arrays["h"] = steps["h"]
        # Fields of packed steps are strided, and need not be aligned.
        return {name: array.copy() for name, array in arrays.items()}

    def predict(self, states: Array, steps: Steps, rows: Array) -> tuple[list[Array], Outputs]:
        """Runs the model: the parts of the next state that belong to no source, and what the sources are given."""
        arrays = self.engine.run(self._outputs, self._feed(states, steps, rows == 0))
        outputs = dict(zip(self._outputs, arrays, strict=True))
        parts = [outputs.pop("next_state")]
        if self._bounded:
            kl, bound = outputs["scores"].T[self._bounded]
            outputs[EXCESS] = np.where(rows > 0, kl - bound, 0)[:, None]
        if self._maps:
            patches = outputs.pop("patches")
            outputs |= {name: patches[:, place] for name, place in self._maps.items()}
        if self._keys:
            outputs |= {
                side: np.concatenate([outputs.pop(n) for n in names], 1) for side, names in self._decoded.items()
            }
            outputs |= {"observed": features(steps, self._keys), "previous": states[:, self._previous]}
            parts.append(outputs["observed"])
        return parts, outputs

    def score(self, states: Array, steps: Steps, rows: Array) -> Scored:
        """The caller zeroes the state at row 0."""
        parts, prediction = self.predict(states, steps, rows)
        columns = [prediction["scores"]]
        for source, place in self._places.items():
            state, scores = source.step(states[:, place], steps, rows, prediction)
            parts.append(state)
            columns.append(scores)
        return Scored(
            np.concatenate(parts, 1, dtype=np.float32), np.concatenate(columns, 1, dtype=np.float32), prediction
        )

    def state_of(self, source: ScoreSource, states: Array) -> Array:
        return states[:, self._places[source]]

    def explain(self, score: str, states: Array, steps: Steps, rows: Array) -> Finding | None:
        """What the score's source finds in a batch of one step. For a general score, what the features show."""
        prediction = self.predict(states, steps, rows)[1]
        for each, place in self._places.items():
            if isinstance(each, Diagnosing) and (cause := each.diagnose(states[:, place], steps, rows, prediction)):
                return cause
        source, index = self._owners.get(score) or (self.sources.get("vector"), 0)
        if source is None:
            return None
        return source.explain(index, states[:, self._places[source]], steps, rows, prediction)

    def trace(self, score: str | None, states: Array, steps: Steps, rows: Array) -> Traces | None:
        """What the score's source expected of the vector keys or, if it predicts none, what the last source did."""
        owner, index = self._owners.get(score or "", (None, 0))
        side = owner.specs[index].side if owner else None
        for source in filter(None, [owner, *reversed(self._places)]):
            if isinstance(source, Traceable):
                state = states[:, self._places[source]]
                return source.trace(side, state, steps, rows, self.predict(states, steps, rows)[1])
        return None

    def pictures(self, states: Array, steps: Steps, first: Array) -> dict[str, dict[str, Array]]:
        """The decoded observation, by side (`prior` or `post`) and key."""
        wanted = [(side, key) for side in SIDES for key in self._index if self._decodes(side, key)]
        outputs = [picture_output(side, self._index[key]) for side, key in wanted]
        arrays = self.engine.run(outputs, self._feed(states, steps, first)) if outputs else []
        pictures: dict[str, dict[str, Array]] = {side: {} for side in SIDES}
        for (side, key), array in zip(wanted, arrays, strict=True):
            pictures[side][key] = array
        return pictures


def _slices(sizes: Iterable[int]) -> list[slice]:
    return [slice(*pair) for pair in pairwise(accumulate(sizes, initial=0))]
