"""Encoded pictures as pixels."""

import io

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array


def decode_picture(content: bytes) -> Array:
    """A JPEG or PNG as height x width x 3 (RGB), or x 1 if it is grey."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=("JPEG", "PNG")) as picture:
            mode = picture.mode
            pixels = np.asarray(picture if mode in ("L", "RGB") else picture.convert("RGB"))
    except UnidentifiedImageError as error:
        raise InputError("a picture is neither JPEG nor PNG") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"a picture is damaged ({error})") from error
    if mode.startswith(("I", "F")):
        raise InputError("a picture has more than 8 bits a channel, as depth maps do, which offmap does not read")
    return pixels.reshape(*pixels.shape[:2], -1)
