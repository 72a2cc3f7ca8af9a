"""How a model is fine-tuned. It has a file of its own, so that `--help` needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """`ewc` is the penalty's strength, and `rehearsal` the old regime's share of the data. Both 0 is naive."""

    ewc: float = 10.0
    rehearsal: float = 0.5
    learning_rate: float = 3e-3
    seed: int = 0
