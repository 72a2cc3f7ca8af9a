"""One gradient update. On CUDA it is captured once and replayed, since kernel launches limit small models."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from offmap.spaces import Array
from offmap_models.training.descent.soap import Soap
from offmap_models.worlds.encoding import InputEncoder
from offmap_models.worlds.interface import Sequences, TrainableWorldModel

Loss = Callable[[Sequences], tuple[Tensor, dict[str, Tensor]]]
_GRADIENT_CLIP = 100.0
_UPDATES_BEFORE_CAPTURE = 3


class Learner:
    def __init__(
        self,
        world: TrainableWorldModel,
        device: torch.device,
        weight_decay: float,
        loss: Loss | None = None,
        soap: bool = False,
    ) -> None:
        self.world = world.to(device).train().requires_grad_()
        self._device, self._loss = device, loss or world.loss
        self._encoder = InputEncoder(world.spaces).to(device)
        self._captures = device.type == "cuda"
        self._rate = torch.zeros((), device=device)
        adam = partial(torch.optim.AdamW, eps=1e-5, fused=True, capturable=self._captures)
        self.optimizer = (Soap if soap else adam)(world.parameters(), self._rate, weight_decay=weight_decay)
        self._fields: list[Tensor] = []
        self._figures: dict[str, Tensor] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._updates = 0

    def _tensors(self, rows: Array) -> list[Tensor]:
        arrays = [rows["step"]["action"], rows["first"], rows["reward"], rows["terminal"]]
        arrays += [rows["step"]["observation"][name] for name in self.world.spaces.observations]
        return [torch.from_numpy(array.copy()) for array in arrays]

    def _encode(self, fields: list[Tensor]) -> Sequences:
        action, first, reward, terminal, *keys = fields
        observation = self._encoder.observation(dict(zip(self.world.spaces.observations, keys, strict=True)))
        return Sequences(observation, self._encoder.action(action, first), first, reward, terminal)

    def sequences(self, rows: Array) -> Sequences:
        """Rows of a `Buffer`, as the model takes them."""
        return self._encode([tensor.to(self._device) for tensor in self._tensors(rows)])

    def update(self, rows: Array, learning_rate: float) -> dict[str, Tensor]:
        """The figures are valid until the next update, and reading one waits for the device."""
        self._rate.fill_(learning_rate)
        if self._graph is not None:
            for static, tensor in zip(self._fields, self._tensors(rows), strict=True):
                static.copy_(tensor)
            self._graph.replay()
        else:
            self._fields = [tensor.to(self._device) for tensor in self._tensors(rows)]
            (self._warm_up_or_capture if self._captures else self._descend)()
        if isinstance(self.optimizer, Soap):
            self.optimizer.update_bases()
        return self._figures

    def _warm_up_or_capture(self) -> None:
        self._updates += 1
        if self._updates > _UPDATES_BEFORE_CAPTURE:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._descend()
            self._graph.replay()
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._descend()
        torch.cuda.synchronize()

    def _descend(self) -> None:
        self.optimizer.zero_grad()
        loss, figures = self._loss(self._encode(self._fields))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.world.parameters(), _GRADIENT_CLIP, foreach=True)
        self.optimizer.step()
        self._figures = {name: value.detach() for name, value in {"loss": loss, **figures}.items()}

    def tensors(self) -> dict[str, Tensor]:
        """The weights and the optimiser's moments."""
        tensors = {f"world/{name}": tensor for name, tensor in self.world.state_dict().items()}
        for name, parameter in self.world.named_parameters():
            tensors |= {f"{kind}/{name}": value for kind, value in self.optimizer.state.get(parameter, {}).items()}
        return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        weights, parameters = {}, dict(self.world.named_parameters())
        for path, tensor in tensors.items():
            kind, _, name = path.partition("/")
            if kind == "world":
                weights[name] = tensor
            else:
                self.optimizer.state[parameters[name]][kind] = tensor.to(self._device)
        self.world.load_state_dict(weights)
