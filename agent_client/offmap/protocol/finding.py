"""What was wrong with a step, as data. A halt's `reason` says the same in a sentence."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Finding:
    """docs/scores.md lists the kinds, and what `observed` and `expected` are for each. What does not apply is None."""

    kind: str
    key: str | None = None
    """The observation key."""
    feature: str | None = None
    """The name of the joint, sensor or motor."""
    pixel: tuple[int, int] | None = None
    """(x, y) from the top left corner of the image, at the size that the model takes."""
    first_step: int | None = None
    """The step at which it began, as far as can be told."""
    observed: float | None = None
    expected: float | None = None
