"""Adam in the eigenbasis of each weight matrix's gradients (SOAP, Vyas et al. 2024), on its shorter side.

An update costs a fifth more than Adam's, but on the benchmark's images it reaches a lower loss in the same time.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_MEAN_KEEP, _SQUARE_KEEP, _COVARIANCE_KEEP = 0.9, 0.99, 0.95
_EPSILON = 1e-6
_LONGEST_SIDE = 520
_SMALL_MATRIX = 20_000
_COVARIANCE_EVERY, _ROTATE_EVERY = 2, 20


def _axes(weight: Tensor) -> list[int]:
    if weight.ndim != 2:
        return []
    axes = sorted((axis for axis in (1, 0) if 1 < weight.shape[axis] <= _LONGEST_SIDE), key=weight.size)
    return axes if weight.numel() <= _SMALL_MATRIX else axes[:1]


def _times(values: Tensor, matrix: Tensor, axis: int) -> Tensor:
    return values @ matrix if axis else matrix.T @ values


class Soap(torch.optim.Optimizer):
    """`step` is the same work every time, so that CUDA can capture it. Call `update_bases` after each."""

    def __init__(self, parameters: Iterable[Tensor], rate: Tensor, weight_decay: float) -> None:
        super().__init__(parameters, {})
        self._rate, self._weight_decay, self._calls = rate, weight_decay, 0
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state.update(step=weight.new_zeros(()), mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            for axis in _axes(weight):
                state[f"basis_{axis}"] = torch.eye(weight.shape[axis], device=weight.device)
                state[f"covariance_{axis}"] = torch.zeros_like(state[f"basis_{axis}"])

    def _trained(self) -> Iterator[tuple[Tensor, Tensor, dict[str, Tensor]]]:
        return ((weight, weight.grad, state) for weight, state in self.state.items() if weight.grad is not None)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight, gradient, state in self._trained():
            bases = {axis: state[f"basis_{axis}"] for axis in _axes(weight)}
            for axis, basis in bases.items():
                gradient = _times(gradient, basis, axis)
            count = state["step"].add_(1)
            state["mean"].lerp_(gradient, 1 - _MEAN_KEEP)
            state["square"].mul_(_SQUARE_KEEP).addcmul_(gradient, gradient, value=1 - _SQUARE_KEEP)
            change = state["mean"] / state["square"].sqrt().add_(_EPSILON)
            for axis, basis in bases.items():
                change = _times(change, basis.T, axis)
            size = self._rate * (1 - _SQUARE_KEEP**count).sqrt() / (1 - _MEAN_KEEP**count)
            weight.mul_(1 - self._rate * self._weight_decay).addcmul_(change, size, value=-1)

    @torch.no_grad()
    def update_bases(self) -> None:
        """Updates the gradients' covariances, and every few calls rotates the bases to their eigenvectors."""
        count, self._calls = self._calls, self._calls + 1
        if count % _COVARIANCE_EVERY:
            return
        for weight, gradient, state in self._trained():
            for axis in _axes(weight):
                # A gradient that is not finite is reported by the training loop, and must not fail here first.
                lines = (gradient.T if axis else gradient).nan_to_num(0, 0, 0)
                state[f"covariance_{axis}"].addmm_(lines, lines.T, beta=_COVARIANCE_KEEP)
                if count % _ROTATE_EVERY == 0:
                    _rotate(state, axis)


def _rotate(state: dict[str, Tensor], axis: int) -> None:
    # In single precision, LAPACK can fail to converge on the many zero eigenvalues of unused units.
    basis = torch.linalg.eigh(state[f"covariance_{axis}"].double()).eigenvectors.float()
    turn = state[f"basis_{axis}"].T @ basis
    state["mean"].copy_(_times(state["mean"], turn, axis))
    state["square"].copy_(_times(state["square"], turn.square(), axis))
    state[f"basis_{axis}"].copy_(basis)
