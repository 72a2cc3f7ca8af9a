"""The papers' formulas. Latents are log-probabilities, [batch, groups, classes]; `_0` marks the empty history."""

import torch
from torch import Tensor


def kl(p: Tensor, q: Tensor) -> Tensor:
    """KL[p || q] in nats, summed over the groups."""
    return (p.exp() * (p - q)).flatten(1).sum(1)


def kl_bound(post: Tensor, prior_0: Tensor, post_0: Tensor) -> Tensor:
    """KL[post || prior_0] - KL[post || post_0] (Zollicoffer et al. 2025, Eq. 4). The entropies cancel."""
    return (post.exp() * (post_0 - prior_0)).flatten(1).sum(1)


def pp_mare(expected: list[Tensor], reconstructed: list[Tensor]) -> Tensor:
    """Mean absolute difference of the prior's and the posterior's reconstructions (Eq. 6), over all keys given."""
    gaps = [(prior - post).abs().flatten(1) for prior, post in zip(expected, reconstructed, strict=True)]
    return torch.cat(gaps, 1).mean(1)
