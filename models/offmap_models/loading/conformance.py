"""Checks that a world model follows the rules of its interface, on seeded random steps."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offmap.errors import InputError
from offmap.spaces import Key, Spaces, shape_text
from offmap_models.scores.graph import ScoringGraph, built_in_scores
from offmap_models.worlds.encoding import InputEncoder
from offmap_models.worlds.interface import Prediction, WorldModel

_BATCH = 5
_ROWS = 4
_LONG_RUN = 256
_LATENTS = ("post", "prior", "post_0", "prior_0")


class NonConformant(InputError):
    """A world model breaks the rule that the message names."""

    def __init__(self, rule: str, finding: str) -> None:
        super().__init__(f"the world model fails the {rule} check: {finding}")
        self.rule = rule


@dataclass(frozen=True)
class _Inputs:
    observation: dict[str, Tensor]
    action: Tensor

    def rows(self, index: slice | list[int]) -> "_Inputs":
        return _Inputs({name: value[index] for name, value in self.observation.items()}, self.action[index])


def check_world_model(world: WorldModel, *, export: bool = True) -> None:
    """Raises `NonConformant` at the first broken rule. It works on a copy, in evaluation mode, on the CPU.

    A model that fails only `export` still works, in plain PyTorch.
    """
    if not isinstance(world, WorldModel):
        raise NonConformant("shapes", f"it is a {type(world).__name__}, not an offmap_models.WorldModel")
    with _errors_break("shapes", "copying it"):
        world = deepcopy(world).cpu().eval()
    check_essentials(world)
    with torch.no_grad():
        _check_isolation_from_nan(world)
        _check_bounded_state(world)
    if export:
        from offmap_models.engines.export import export as to_onnx

        for h_size in {0, world.h_size}:
            with _errors_break("export", "tracing it to ONNX"):
                to_onnx(ScoringGraph(world, h_size))


@torch.no_grad()
def check_essentials(world: WorldModel) -> None:
    """The rules that take only a few steps to check."""
    state, rows, history = _initial_states(world, _BATCH), _random_rows(world.spaces), []
    for inputs in rows:
        outputs = _step(world, state, inputs)
        history.append(outputs)
        _require_same("determinism", outputs, _step(world, state, inputs), "differs when a step is repeated")
        _check_batch_independence(world, state, inputs, outputs)
        state = outputs["state"]
    again = _step(world, _initial_states(world, _BATCH), rows[0])
    _require_same("reset", history[0], again, "remembers an earlier episode; keep all memory in the state")
    if world.h_size:
        h = torch.linspace(-1, 0.9, _BATCH * world.h_size).reshape(_BATCH, -1)
        if not _difference(_step(world, state, rows[-1], h), _step(world, state, rows[-1], -h)):
            raise NonConformant("own h", f"h_size is {world.h_size}, but step ignores h")


@torch.no_grad()
def fingerprint(world: WorldModel) -> list[list[float]]:
    """For each of a few random episodes, the size of every output. It changes when the model's behaviour does."""
    state, outputs = _initial_states(world, _BATCH), {}
    for inputs in _random_rows(world.spaces):
        outputs = _step(world, state, inputs)
        state = outputs["state"]
    sizes = [outputs[name].reshape(_BATCH, -1).abs().mean(1) for name in sorted(outputs)]
    return [[float(f"{size:.6g}") for size in row] for row in torch.stack(sizes, 1).tolist()]


@contextmanager
def _errors_break(rule: str, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise NonConformant(rule, f"{doing} raised {type(error).__name__}: {cause:.200}") from error


def _random_rows(spaces: Spaces) -> list[_Inputs]:
    """The first rows of a batch of episodes. NumPy's legacy generator is used because its stream never changes."""
    rng, encoder, actions = np.random.RandomState(0), InputEncoder(spaces), spaces.actions

    def values(key: Key) -> Tensor:
        shape = (_BATCH, *key.shape)
        drawn = rng.uniform(-1, 1, shape) if key.kind == "vector" else rng.randint(0, key.classes or 256, shape)
        return torch.tensor(drawn).float()

    rows = []
    for row in range(_ROWS):
        taken = torch.tensor(rng.uniform(actions.low, actions.high, (_BATCH, len(actions.low)))).float()
        action = encoder.action(taken.round() if actions.kind == "discrete" else taken, torch.full((_BATCH,), row == 0))
        rows.append(_Inputs(encoder.observation({n: values(key) for n, key in spaces.observations.items()}), action))
    return rows


def _initial_states(world: WorldModel, batch: int) -> Tensor:
    with _errors_break("shapes", "initial_state"):
        state = world.initial_state()
    if not isinstance(state, Tensor) or state.ndim != 1 or state.dtype != torch.float32:
        raise NonConformant("shapes", "initial_state must return a float32 tensor with one axis")
    return state.repeat(batch, 1)


def _call(world: WorldModel, state: Tensor, inputs: _Inputs, h: Tensor | None, rule: str) -> dict[str, Tensor]:
    """One step's outputs by name, each with a row for every agent."""
    given = deepcopy(inputs)
    with _errors_break(rule, f"step, on a batch of {len(state)},"):
        following, prediction = world.step(state.clone(), given.observation, given.action, h)
    before, after = ([each.action, *each.observation.values()] for each in (inputs, given))
    if not all(torch.equal(old.nan_to_num(), new.nan_to_num()) for old, new in zip(before, after, strict=True)):
        raise NonConformant("determinism", "step changes its observation or action in place")
    if not isinstance(prediction, Prediction):
        raise NonConformant("shapes", "step must return the next state and a Prediction")
    outputs = {"state": _shaped("the next state", following, state.shape)}
    outputs |= _latents(prediction, len(state)) | _pictures(prediction, inputs.observation)
    for name, score in prediction.scores.items():
        if name in built_in_scores(world.spaces):
            raise NonConformant("shapes", f'the name of the score "{name}" is taken by a built-in score')
        outputs[f'scores["{name}"]'] = _shaped(f'scores["{name}"]', score, (len(state),))
    for name, extra in prediction.extras.items():
        shape = (len(state), *getattr(extra, "shape", ())[1:])
        outputs[f'extras["{name}"]'] = _shaped(f'extras["{name}"]', extra, shape)
    if not (prediction.scores or prediction.expected or prediction.extras or {"post", "prior"} <= outputs.keys()):
        raise NonConformant("shapes", "the prediction needs post and prior, or expected, or scores")
    return outputs


def _step(world: WorldModel, state: Tensor, inputs: _Inputs, h: Tensor | None = None) -> dict[str, Tensor]:
    outputs = _call(world, state, inputs, h, "shapes" if h is None else "own h")
    for name, value in outputs.items():
        if not value.isfinite().all():
            raise NonConformant("bounded state" if name == "state" else "finite outputs", f"{name} is not finite")
        if name in _LATENTS and value.logsumexp(-1).abs().max() > 1e-3:
            raise NonConformant("log-probabilities", f"{name} is not normalised over its last axis: use log_softmax")
    return outputs


def _shaped(what: str, value: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype != torch.float32:
        raise NonConformant("shapes", f"{what} is not a float32 tensor")
    if value.shape != shape:
        raise NonConformant("shapes", f"{what} is {shape_text(value.shape)}, not {shape_text(shape)}")
    return value.clone()


def _latents(prediction: Prediction, batch: int) -> dict[str, Tensor]:
    given = {name: value for name in _LATENTS if (value := getattr(prediction, name)) is not None}
    latents: dict[str, Tensor] = {}
    for name, value in given.items():
        if not isinstance(value, Tensor) or value.ndim != 3:
            raise NonConformant("shapes", f"{name} must be a tensor of batch x groups x classes")
        shared = name.endswith("_0") and len(value) == 1
        shape = (batch, *next(iter(given.values())).shape[1:])
        latents[name] = _shaped(name, value.expand(batch, -1, -1) if shared else value, shape)
    return latents


def _pictures(prediction: Prediction, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
    pictures = {}
    for side, decoded in (("expected", prediction.expected), ("reconstructed", prediction.reconstructed)):
        for name, value in decoded.items():
            if name not in observation:
                raise NonConformant("shapes", f'{side} has the key "{name}", which the model\'s spaces lack')
            pictures[f'{side}["{name}"]'] = _shaped(f'{side}["{name}"]', value, observation[name].shape)
    return pictures


def _difference(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], tolerance: float = 1e-5) -> str | None:
    """The name of the first output that differs."""
    for name, value in ours.items():
        if name not in theirs or not torch.allclose(value, theirs[name], tolerance, tolerance):
            return name
    return None


def _require_same(rule: str, ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], finding: str) -> None:
    if name := _difference(ours, theirs):
        raise NonConformant(rule, f"{name} {finding}")


def _rows(outputs: Mapping[str, Tensor], index: slice) -> dict[str, Tensor]:
    return {name: value[index] for name, value in outputs.items()}


def _check_batch_independence(world: WorldModel, state: Tensor, inputs: _Inputs, outputs: dict[str, Tensor]) -> None:
    alone = [slice(row, row + 1) for row in range(_BATCH)]
    differing = [_difference(_rows(outputs, row), _step(world, state[row], inputs.rows(row)), 1e-2) for row in alone]
    # Another batch size rounds differently, which may flip a near-tie between classes in a row or two.
    if len(names := list(filter(None, differing))) > _BATCH // 2:
        raise NonConformant("batch independence", f"{names[0]} changes when an agent is scored alone")
    copies = [0] * _BATCH
    among_copies = _step(world, state[copies], inputs.rows(copies))
    finding = "depends on the other agents in the batch"
    _require_same("batch independence", _rows(outputs, alone[0]), _rows(among_copies, alone[0]), finding)


def _check_isolation_from_nan(world: WorldModel) -> None:
    """One agent's broken sensor or action is scored in the same batch as the others, and then discarded."""
    state, inputs = _initial_states(world, _BATCH), _random_rows(world.spaces)[1]
    spoiled, others = deepcopy(inputs), slice(-1)
    for name, key in world.spaces.observations.items():
        if key.kind == "vector":
            spoiled.observation[name][-1] = torch.nan
    if world.spaces.actions.kind == "continuous":
        spoiled.action[-1] = torch.nan
    ours, theirs = (_rows(_call(world, state, each, None, "batch independence"), others) for each in (inputs, spoiled))
    _require_same("batch independence", ours, theirs, "is changed by a NaN in another agent's step")


def _check_bounded_state(world: WorldModel) -> None:
    """On repeating inputs, a state that still grows at its early rate is taken to be unbounded."""
    state, rows, sizes = _initial_states(world, 1), _random_rows(world.spaces), []
    for row in range(_LONG_RUN):
        state = _step(world, state, rows[row and 1 + row % (_ROWS - 1)].rows([0]))["state"]
        sizes.append(state[0].abs())
    _, second, third, last = torch.stack(sizes).reshape(4, _LONG_RUN // 4, len(state[0])).amax(1)
    climbing = (last > 10) & (last > 1.2 * third) & (third > 1.2 * second) & (last - third > 0.9 * (third - second))
    if climbing.any():
        index = int(climbing.nonzero()[0])
        raise NonConformant("bounded state", f"state[{index}] is {last[index]:.3g} after {_LONG_RUN} steps, and rising")
