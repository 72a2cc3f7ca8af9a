"""The optimiser of the small preset."""

from functools import partial

import pytest
import torch

from offmap_models.training.descent.soap import Soap

ADAM = partial(torch.optim.AdamW, betas=(0.9, 0.99), weight_decay=0)


def final_loss(make):
    """Of a linear regression whose inputs are strongly correlated, which is what Adam cannot undo."""
    torch.manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(12, 12)).Q * torch.logspace(0, -2, 12)
    inputs = torch.randn(256, 12) @ mixing.T
    targets, layer = inputs @ torch.randn(12, 30), torch.nn.Linear(12, 30)
    unused = torch.nn.Parameter(torch.ones(3, 3))
    rate = torch.zeros(())
    optimizer = make([*layer.parameters(), unused], rate)
    for update in range(200):
        rate.fill_(0.1 * (1 - update / 200))
        optimizer.zero_grad()
        (loss := (layer(inputs) - targets).square().mean()).backward()
        optimizer.step()
        getattr(optimizer, "update_bases", lambda: None)()
    assert unused.eq(1).all()
    return loss.item()


def test_it_fits_an_ill_conditioned_problem_sooner_than_adam():
    assert final_loss(partial(Soap, weight_decay=0)) < final_loss(ADAM) / 1.5


def test_until_its_bases_are_updated_it_is_adam(monkeypatch):
    monkeypatch.setattr(Soap, "update_bases", lambda self: None)
    assert final_loss(partial(Soap, weight_decay=0.01)) == pytest.approx(
        final_loss(partial(ADAM, weight_decay=0.01)), 0.01
    )
