"""The linear algebra that the camera sources share."""

import numpy as np

from offmap.spaces import Array


def ridge(inputs: Array, targets: Array, penalty: float) -> Array:
    """Least-squares weights. `penalty` is for each row, so that it means the same for any number of them."""
    gram = (inputs.T @ inputs).astype(np.float64) + penalty * max(len(inputs), 1) * np.eye(inputs.shape[1])
    return np.linalg.solve(gram, inputs.T @ targets).astype(np.float32)


def principal_axes(values: Array) -> tuple[Array, Array]:
    """The mean squares along the principal axes, largest first, and the axes as columns."""
    squares, axes = np.linalg.eigh((values.T @ values).astype(np.float64) / max(len(values), 1))
    return np.maximum(squares[::-1], 0).astype(np.float32), axes[:, ::-1].astype(np.float32)


def spreads(values: Array) -> Array:
    """Standard deviations to divide by. A constant column gets 1."""
    deviations = values.std(0)
    return np.where(deviations > 1e-9, deviations, 1).astype(np.float32)


def squared_distances(points: Array, centres: Array) -> Array:
    squares = (points**2).sum(-1)[..., None] - 2 * points @ centres.T + (centres**2).sum(1)
    return np.asarray(np.maximum(squares, 0))
