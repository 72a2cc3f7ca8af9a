"""One part of an observation, and bringing its values into the shape that the model takes."""

import io
import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from offmap.errors import InputError, NotFinite
from offmap.spaces.values import (
    Array,
    numbers,
    shape_text,
)


@dataclass(frozen=True)
class Key:
    """One part of an observation.

    `shape` is what the model takes: height x width x channels for an image, one length for a vector,
    and nothing for a discrete value. An image of `source_shape` is resized to it. A vector may have
    `names` for its features, and `periods`: 360 or 2 pi for an angle that wraps, and 0 for any other feature.

    An image's `content` says that it is a real camera's picture, a depth image or a grid of an encoder's features.
    A step holds every image as bytes, so the last two state the `limits` that become 0 and 255.
    A camera with a `jpeg_quality` travels compressed, and its model is fitted on frames that were compressed alike.
    """

    kind: Literal["image", "vector", "discrete"]
    shape: tuple[int, ...]
    source_shape: tuple[int, ...] | None = None
    classes: int | None = None
    names: tuple[str, ...] | None = None
    periods: tuple[float, ...] | None = None
    content: Literal["camera", "depth", "features"] | None = None
    limits: tuple[float, float] | None = None
    jpeg_quality: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        axes = {"image": 3, "vector": 1, "discrete": 0}[self.kind]
        if len(self.shape) != axes or min(self.shape, default=1) < 1:
            raise InputError(f"a key of kind {self.kind} cannot have the shape {shape_text(self.shape)}")
        if (self.kind == "discrete") != bool(self.classes):
            raise InputError("discrete keys, and no others, state their number of classes")
        if self.periods and not (self.shape == (len(self.periods),) and all(0 <= p < math.inf for p in self.periods)):
            raise InputError("periods holds a number from 0 up for each feature of a vector")
        if self.content and self.kind != "image":
            raise InputError(f"a key of kind {self.kind} cannot have the content {self.content}")
        if self.jpeg_quality is not None and not (self.content == "camera" and 0 < self.jpeg_quality <= 100):
            raise InputError("only a camera has a JPEG quality, from 1 to 100")
        if (self.content in ("depth", "features")) != bool(self.limits):
            raise InputError("depth images and grids of features, and no other keys, state their limits")
        if self.limits and not 0 < self.limits[1] - self.limits[0] < math.inf:
            raise InputError("an image's limits must be finite, with the lower one first")

    @property
    def width(self) -> int:
        """How many numbers the model is given: a discrete value arrives one-hot."""
        return self.classes or math.prod(self.shape)

    def values(self, value: object, what: str) -> Array:
        """One observation of this key as an array. An image may be the bytes of a JPEG or PNG file."""
        if self.kind != "image" or not isinstance(value, bytes | bytearray):
            return numbers(value, what)
        from PIL import JpegImagePlugin, PngImagePlugin

        # `Image.open` would warn of a huge picture, which is refused here before it is decoded.
        opened = PngImagePlugin.PngImageFile if value.startswith(b"\x89PNG") else JpegImagePlugin.JpegImageFile
        sizes = [shape[:2] for shape in (self.source_shape, self.shape) if shape]
        try:
            with opened(io.BytesIO(value)) as image:
                size = (image.height, image.width)
                if size in sizes:
                    return np.asarray(image.convert("RGB") if self.shape[2] == 3 and image.mode != "RGB" else image)
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"{what} holds bytes that are not a whole JPEG or PNG file") from error
        raise InputError(f"{what} is {shape_text(size)} pixels, but the model takes {shape_text(sizes[0])}")

    def convert(self, rows: Array, what: str, taker: str) -> Array:
        """Rows of this key as the environment has them, in the model's shape."""
        given = rows.shape[1:]
        if self.kind == "image":
            if (images := self._channels_last(rows)) is not None:
                return _resize(self._bytes(images, what), self.shape)
        elif math.prod(given) == math.prod(self.shape):
            return rows.reshape(len(rows), *self.shape)
        takes = " or ".join(shape_text(shape) for shape in (self.source_shape, self.shape) if shape is not None)
        raise InputError(f"{what} is {shape_text(given)}, but {taker} takes {takes}")

    def _bytes(self, images: Array, what: str) -> Array:
        if self.limits is None:
            return _pixels(images, what)
        if self.content == "features" and not np.isfinite(images).all():
            raise NotFinite(what)
        low, high = self.limits
        levels = (images.astype(np.float32) - low) * (255 / (high - low))
        # Depth cameras mark a pixel with no return as 0, NaN or infinity.
        levels[~np.isfinite(levels)] = 0
        return np.asarray(levels.clip(0, 255).round(), np.uint8)

    def _channels_last(self, rows: Array) -> Array | None:
        if rows.ndim == 3:
            rows = rows[..., None]
        layouts = (rows, np.moveaxis(rows, 1, -1)) if rows.ndim == 4 else ()
        return next((images for images in layouts if images.shape[1:] in (self.shape, self.source_shape)), None)


def _pixels(images: Array, what: str) -> Array:
    if images.dtype == np.uint8:
        return images
    with np.errstate(invalid="ignore"):
        pixels = images.astype(np.uint8)
    if not np.array_equal(pixels, images):
        if not np.isfinite(images).all():
            raise NotFinite(what)
        raise InputError(
            f"{what} is {images.dtype.name} from {images.min():.3g} to {images.max():.3g}, "
            "but an image holds whole numbers from 0 to 255 (uint8)"
        )
    return pixels


def _resize(images: Array, shape: tuple[int, ...]) -> Array:
    if images.shape[1:] == shape:
        return images
    if shape[2] > 16 and shape[0] <= images.shape[1] and shape[1] <= images.shape[2]:
        return _cell_means(images, shape)
    from PIL import Image

    def shrink(plane: Array) -> Array:
        return np.asarray(Image.fromarray(plane).resize((shape[1], shape[0]), Image.Resampling.BOX))

    resized = np.empty((len(images), *shape), np.uint8)
    for source, target in zip(images, resized, strict=True):
        if shape[2] == 3:
            target[...] = shrink(source)
        else:
            for channel in range(shape[2]):
                target[..., channel] = shrink(source[..., channel])
    return resized


def _cell_means(images: Array, shape: tuple[int, ...]) -> Array:
    """Shrinks all channels at once, where Pillow would take a call for each."""
    means = images.astype(np.float32)
    for axis in (1, 2):
        edges = np.arange(shape[axis - 1] + 1) * images.shape[axis] // shape[axis - 1]
        means = np.add.reduceat(means, edges[:-1], axis) / np.diff(edges).reshape(-1, *[1] * (3 - axis))
    return means.round().astype(np.uint8)
