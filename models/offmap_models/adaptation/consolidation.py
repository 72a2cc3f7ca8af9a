"""Elastic weight consolidation (Kirkpatrick et al. 2017)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from offmap_models.training.descent.learner import Loss
from offmap_models.worlds.interface import Sequences, TrainableWorldModel


def fisher_information(world: TrainableWorldModel, batches: Iterable[Sequences]) -> list[Tensor]:
    """The diagonal of the empirical Fisher information of one row, for each parameter.

    A batch's gradient is a mean over its rows, so near an optimum its square is a row's divided by their number.
    """
    parameters = list(world.parameters())
    sums, count = [torch.zeros_like(parameter) for parameter in parameters], 0
    for batch in batches:
        gradients = torch.autograd.grad(world.loss(batch)[0], parameters, materialize_grads=True)
        for total, gradient in zip(sums, gradients, strict=True):
            total.addcmul_(gradient, gradient, value=batch.first.numel())
        count += 1
    return [total / count for total in sums]


def consolidated_loss(world: TrainableWorldModel, fisher: list[Tensor], strength: float) -> Loss:
    """The model's loss plus strength / 2 * sum(F * (weight - its present value)^2)."""
    parameters = list(world.parameters())
    anchors = [parameter.detach().clone() for parameter in parameters]

    def loss(sequences: Sequences) -> tuple[Tensor, dict[str, Tensor]]:
        value, figures = world.loss(sequences)
        terms = [
            (importance * (parameter - anchor).square()).sum()
            for importance, parameter, anchor in zip(fisher, parameters, anchors, strict=True)
        ]
        penalty = strength / 2 * torch.stack(terms).sum()
        return value + penalty, figures | {"ewc": penalty}

    return loss
