"""Trains more often on the worst-reconstructed steps.

The halting rule's limits are set by the worst nominal steps. After a short fine-tuning those are the rare views of the
new regime, which uniform sampling shows too seldom to learn.
"""

from collections.abc import Callable

import numpy as np

from offmap.spaces import Array
from offmap_models.training.descent.buffer import Sampler

_RENEW_EVERY = 40
# In batches.
_CANDIDATES, _KEPT = 10, 3
# A sequence begins in mid-episode with an empty state, so its first rows are hard for no good reason.
_SETTLING_ROWS = 2


class HardCases:
    """Half of each batch comes from `source`, and half from those of its sequences that have the worst row.

    `errors` takes a batch of sequences to each row's error, [batch, length].
    """

    def __init__(self, source: Sampler, errors: Callable[[Array], Array]) -> None:
        self._source, self._errors = source, errors
        self._hardest: Array | None = None
        self._batches = 0

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> Array:
        if self._hardest is None or self._batches % _RENEW_EVERY == 0:
            candidates = [] if self._hardest is None else np.split(self._hardest, _KEPT)
            candidates += [self._source.sample(rng, batch, length) for _ in range(_CANDIDATES)]
            worst = np.concatenate([self._errors(each)[:, _SETTLING_ROWS:].max(1) for each in candidates])
            self._hardest = np.concatenate(candidates)[np.argsort(-worst)[: _KEPT * batch]]
        self._batches += 1
        hard = rng.choice(self._hardest, batch // 2, replace=False)
        return np.concatenate([self._source.sample(rng, batch - len(hard), length), hard])
