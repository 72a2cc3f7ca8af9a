"""Collecting the parts of a converted model, and assembling them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.importers.stages import Style, fork, hidden, linear, mlp, operation
from offmap_models.importers.weights import Unit, Unsupported
from offmap_models.worlds.dreamer import Dreamer, DreamerConfig


class Conversion:
    """`config` holds the plain fields of a `DreamerConfig`; `stacks` and `tensors` go by the `Dreamer`'s own names."""

    def __init__(
        self, framework: str, prior: Sequence[Unit], style: Style, groups: int | None, classes: int, unimix: float
    ) -> None:
        """The prior's network shows the sizes of h and z."""
        deter, stoch = prior[0].inputs, prior[-1].outputs
        if classes < 2:
            raise Unsupported("the latents are Gaussian, and offmap imports only categorical ones")
        if stoch != (groups or stoch // classes) * classes:
            split = f"{groups or 'a whole number of'} groups of {classes} classes"
            raise InputError(f"the checkpoint's latent has {stoch} values, which are not {split}: check the settings")
        self.framework, self.deter, self.stoch = framework, deter, stoch
        self.config: dict[str, Any] = {"deter": deter, "groups": stoch // classes, "classes": classes, "unimix": unimix}
        self.stacks = {"prior_net": mlp(prior, style)}
        self.tensors: dict[str, Tensor] = {}
        self.warnings: list[str] = []

    def train_like(self, dynamics: float, representation: float, free_nats: float) -> None:
        """Sets the weights of the two KL terms, relative to a reconstruction loss of half the squared error."""
        total = dynamics + representation
        self.config |= {"kl_scale": total, "kl_balance": dynamics / total if total else 1, "free_nats": free_nats}

    def plain_core(self, inputs: Unit, gates: Unit, style: Style) -> int:
        """A GRU whose `gates` take [h, x]. Returns the width of the action."""
        self.stacks["core_inputs"] = fork("concatenate", (self.deter, None), (inputs.inputs, hidden([inputs], style)))
        self.stacks["core_gates"] = linear(gates) + style.normed(gates)
        return inputs.inputs - self.stoch

    def block_core(self, deter: Unit, stoch: Unit, action: Unit, gates: Sequence[Unit], style: Style) -> int:
        """A block-diagonal GRU. Returns the width of the action."""
        self.config["blocks"] = gates[-1].blocks
        self.stacks["core_inputs"] = fork(
            "concatenate",
            (self.deter, hidden([deter], style)),
            (self.stoch, hidden([stoch], style)),
            (action.inputs, operation("clip") + hidden([action], style)),
        )
        self.stacks["core_gates"] = mlp(gates, style)
        return action.inputs

    def start_from(self, start: Tensor | None) -> None:
        if start is not None:
            self.config["learned_start"], self.tensors["start"] = True, start.flatten()

    def posterior(self, units: Sequence[Unit], style: Style, *, sees_h: bool = True) -> None:
        """The first of `units` takes [h, embedding], or the embedding alone."""
        first, *others = units
        blank = torch.zeros(first.outputs, 0 if sees_h else self.deter)
        weight = torch.cat([blank, first.weight], 1)
        self.config |= {"post_units": first.outputs, "embedding_size": weight.shape[1] - self.deter}
        self.tensors["post_from_deter.weight"] = weight[:, : self.deter]
        self.tensors["post_from_embedding.weight"] = weight[:, self.deter :]
        self.tensors["post_from_embedding.bias"] = torch.zeros(first.outputs) if first.bias is None else first.bias
        self.stacks["post_net"] = style.after(first) + mlp(others, style) if others else []
        if not sees_h:
            self.warnings.append("this model's posterior ignores h, so kl_bound is degenerate: use the calibrated rule")

    def vector_decoder(self, trunk: Sequence[Unit], heads: Sequence[Unit], style: Style) -> None:
        """The heads become one layer. Every framework's decoders take [stoch, deter], and ours [deter, stoch]."""
        if heads:
            biases = [torch.zeros(head.outputs) if head.bias is None else head.bias for head in heads]
            joined = replace(heads[0], weight=torch.cat([head.weight for head in heads]), bias=torch.cat(biases))
            first, *others = [*trunk, joined]
            self.stacks["coders.vector_decoder"] = mlp([first.rolled(self.deter), *others], style)

    def assemble(self, spaces: Spaces) -> Dreamer:
        layers = {path.rpartition(".")[2]: [stage.layer for stage in stages] for path, stages in self.stacks.items()}
        world = Dreamer(spaces, DreamerConfig.model_validate(self.config | layers))
        tensors = world.state_dict() | self.tensors
        for path, stages in self.stacks.items():
            names = [name for name, _ in world.get_submodule(path).named_parameters(path)]
            tensors.update(zip(names, (tensor for stage in stages for tensor in stage.tensors), strict=True))
        world.load_state_dict(tensors)
        return world.eval()
