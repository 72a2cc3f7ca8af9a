"""A causal transformer over frames of tokens, in which each layer looks back a fixed number of frames.

Positions are relative, so cached keys stay valid as the window slides, and a cached pass equals a whole one.
"""

import torch
from torch import Tensor, nn

_HIDDEN = -1e4
_HEAD_START = 5.0


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, slots: int, window: int) -> None:
        super().__init__()
        self._width, self._heads, self._slots = width, heads, slots
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        # [frames back, head, query slot, key slot]. Slot k predicts the token that enters at slot k + 1, and
        # most heads begin by looking at that token in an earlier frame, which otherwise takes long to discover.
        bias = torch.zeros(window + 1, heads, slots, slots)
        for head in range(heads - 1):
            bias[1 + head % min(window, 2), head].diagonal(1).fill_(_HEAD_START)
        bias[0, -1, :, 0] = _HEAD_START / 2
        self.bias = nn.Parameter(bias)

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(-1, int(tokens.shape[1]), self._heads, self._width // self._heads).transpose(1, 2)

    def forward(self, tokens: Tensor, cached: Tensor | None, lags: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and the keys and values of the cached tokens and these."""
        query, memory = self.project(tokens).split([self._width, 2 * self._width], -1)
        memory = memory if cached is None else torch.cat([cached, memory], 1)
        key, value = map(self._by_head, memory.split(self._width, -1))
        blocks = self.bias.index_select(0, lags.flatten()).reshape(*lags.shape, self._heads, self._slots, self._slots)
        bias = blocks.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
        logits = self._by_head(query * (self._width // self._heads) ** -0.5) @ key.transpose(2, 3) + bias + mask
        tokens = tokens + self.merge((logits.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens), memory


class WindowedTransformer(nn.Module):
    """A frame has `slots` tokens. The cache is [batch, layers, window x slots, 2 x width], oldest frame first."""

    def __init__(self, width: int, heads: int, layers: int, slots: int, window: int) -> None:
        super().__init__()
        self._slots, self._window = slots, window
        self.cache_shape = (layers, window * slots, 2 * width)
        self.layers = nn.ModuleList(Layer(width, heads, slots, window) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, episodes: Tensor, cache: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """`tokens` are [batch, frames x slots, width]; a frame sees only those with its own number in `episodes`.

        `episodes` is [batch, frames], preceded by the cache's frames if there is one. Each layer's keys and values
        are returned too, likewise.
        """
        frames, known = int(tokens.shape[1]) // self._slots, int(episodes.shape[1])
        times = torch.arange(known, device=tokens.device)
        lags = times[known - frames :, None] - times
        mask = self._mask(lags, episodes[:, known - frames :, None] == episodes[:, None])
        memories = []
        for index, layer in enumerate(self.layers):
            cached = None if cache is None else cache[:, index]
            tokens, memory = layer(tokens, cached, lags.clamp(0, self._window), mask)
            memories.append(memory)
        return self.norm(tokens), memories

    def _mask(self, lags: Tensor, same_episode: Tensor) -> Tensor:
        slots = torch.arange(self._slots, device=lags.device)
        distance = lags[:, None, :, None] * self._slots + slots[:, None, None] - slots
        near = same_episode & (lags <= self._window)
        visible = near[:, :, None, :, None] & (distance >= 0)
        return torch.where(visible, 0.0, _HIDDEN).flatten(3).flatten(1, 2)[:, None]
