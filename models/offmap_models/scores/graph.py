"""One step of a world model and all its scores, as one module that can be traced."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.networks.formulas import kl, kl_bound, pp_mare
from offmap_models.scores.graph_io import DRAWN, SIDES, GraphIO, observation_input, picture_output
from offmap_models.scores.patch_means import PatchMeans
from offmap_models.worlds.encoding import InputEncoder
from offmap_models.worlds.interface import Prediction, WorldModel


class ScoringGraph(nn.Module):
    initial: Tensor

    def __init__(self, world: WorldModel, h_size: int) -> None:
        super().__init__()
        self.world = world
        self.encoder = InputEncoder(world.spaces)
        self._keys = world.spaces.observations
        self._images = [name for name, key in self._keys.items() if key.kind == "image"]
        self._h_size = h_size
        self.patch_means = nn.ModuleList(PatchMeans(self._keys[name].shape) for name in self._images)
        self.register_buffer("initial", world.initial_state().detach())
        self.eval().requires_grad_(False)
        example = self.example(2)
        scores, maps, extras, outputs = self._evaluate(example)
        self.inputs = tuple(example)
        sizes = {name: patches.shape[1] for name, patches in maps.items()}
        shapes = {name: tuple(extra.shape[1:]) for name, extra in extras.items()}
        self.layout = GraphIO(len(self.initial), tuple(scores), tuple(outputs), sizes, shapes)

    def example(self, batch: int) -> dict[str, Tensor]:
        """Valid inputs, to trace or warm up with."""
        steps = np.zeros(batch, self.world.spaces.dtype(self._h_size))
        arrays = {"first": np.ones(batch, bool), "action": steps["action"]}
        arrays |= {observation_input(i): steps["observation"][name] for i, name in enumerate(self._keys)}
        arrays |= {"h": steps["h"]} if self._h_size else {}
        tensors = {name: torch.from_numpy(array.copy()).to(self.initial.device) for name, array in arrays.items()}
        return {"state": self.initial.repeat(batch, 1), **tensors}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._evaluate(dict(zip(self.inputs, inputs, strict=True)))[-1].values())

    def before(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The state and the action that lead to a step."""
        first = inputs["first"]
        return torch.where(first[:, None], self.initial, inputs["state"]), self.encoder.action(inputs["action"], first)

    def _evaluate(self, inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], ...]:
        """The scores, the patches' errors, the model's extras and all the outputs."""
        observation = self.encoder.observation(
            {name: inputs[observation_input(i)] for i, name in enumerate(self._keys)}
        )
        state, action = self.before(inputs)
        state, prediction = self.world.step(state, observation, action, inputs.get("h"))
        pictures = dict(zip(SIDES, (prediction.expected, prediction.reconstructed), strict=True))
        maps = self._patch_errors(pictures, observation)
        if taken := sorted(built_in_scores(self.world.spaces).intersection(prediction.scores)):
            raise InputError(f'the world model names a score "{taken[0]}", as offmap names one of its own: rename it')
        scores = latent_scores(prediction) | self._pp_mare(pictures) | patch_scores(maps) | {**prediction.scores}
        if not (scores or prediction.expected or prediction.extras):
            raise InputError("the world model's prediction holds nothing to score")
        stacked = torch.stack(list(scores.values()), 1) if scores else action[:, :0]
        outputs = {"next_state": state, "scores": stacked, "action_code": action}
        outputs |= {"patches": torch.cat(list(maps.values()), 1)} if maps else {}
        for side, decoded in pictures.items():
            outputs |= {picture_output(side, i): decoded[name] for i, name in enumerate(self._keys) if name in decoded}
        if taken := sorted(_graph_names(len(self._keys)).intersection(prediction.extras)):
            raise InputError(f'the world model names an extra "{taken[0]}", which the graph already uses: rename it')
        # Copied, because ONNX cannot give a second name to a tensor that is already an input or an output.
        extras = {name: extra.clone() for name, extra in prediction.extras.items()}
        return scores, maps, extras, outputs | extras

    def _pp_mare(self, pictures: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        prior, post = pictures.values()
        both = [name for name in self._keys if name in prior and name in post]
        if compared := [name for name in both if name in self._images] or both:
            return {"pp_mare": pp_mare([prior[name] for name in compared], [post[name] for name in compared])}
        return {}

    def _patch_errors(
        self, pictures: Mapping[str, Mapping[str, Tensor]], observation: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return {
            f"{name}.{side}": patch_means((decoded[name] - observation[name]).abs())
            for name, patch_means in zip(self._images, self.patch_means, strict=True)
            for side, decoded in pictures.items()
            if name in decoded
        }


def built_in_scores(spaces: Spaces) -> set[str]:
    """The names that a model's own scores may not take, whether or not this model has the built-in score."""
    names = {"kl", "kl_bound", "pp_mare", "cusum", "features.linear_worst"}
    names |= {f"features.{side}_{statistic}" for side in SIDES for statistic in ("mean", "worst")}
    for image in (name for name, key in spaces.observations.items() if key.kind == "image"):
        names |= {f"{image}.{side}_{statistic}" for side in SIDES for statistic in ("mean", "worst", "local")}
        names.add(f"{image}.post_least")
    return names


def _graph_names(keys: int) -> set[str]:
    """Every input and output that a graph with this many observation keys may have."""
    names = {"state", "first", "action", "h", DRAWN, "next_state", "scores", "action_code", "patches"}
    for index in range(keys):
        names |= {observation_input(index), *(picture_output(side, index) for side in SIDES)}
    return names


def latent_scores(prediction: Prediction) -> dict[str, Tensor]:
    if prediction.post is None or prediction.prior is None:
        return {}
    scores = {"kl": kl(prediction.post, prediction.prior)}
    if prediction.prior_0 is not None and prediction.post_0 is not None:
        scores["kl_bound"] = kl_bound(prediction.post, prediction.prior_0, prediction.post_0)
    return scores


def patch_scores(maps: Mapping[str, Tensor]) -> dict[str, Tensor]:
    scores: dict[str, Tensor] = {}
    for name, patches in maps.items():
        scores |= {f"{name}_mean": patches.mean(1), f"{name}_worst": patches.amax(1)}
        if name.endswith(".post"):
            scores[f"{name}_least"] = patches.amin(1)
    return scores
