"""A drawn robot with a noisy camera, and tiny encoders with random weights."""

import numpy as np
from scipy import ndimage

from offmap.spaces import Actions, Key, Spaces

HEIGHT, WIDTH, RATE = 64, 80, 30.0
CAMERA = Key("image", (HEIGHT, WIDTH, 3), content="camera")
SPACES = Spaces({"joints": Key("vector", (2,)), "top": CAMERA}, Actions("continuous", (-1, -1), (1, 1), False), RATE)
_GRAIN = np.random.default_rng(0).normal(size=(HEIGHT, WIDTH, 1))
_TABLE = np.array([140, 125, 110]) + 60 * ndimage.gaussian_filter(_GRAIN, (2, 2, 0)) + 5 * _GRAIN
_ROWS, _COLUMNS = np.mgrid[:HEIGHT, :WIDTH]


def play(seed, rows=120, repeat=1):
    """Frames, joints and commands. Two joints move a pale hand past an orange can. Each frame shows `repeat` times."""
    rng = np.random.default_rng(seed)
    time = np.arange(rows + 1)[:, None] / RATE
    path = np.sin(time * rng.uniform(2, 3.5, 2) + rng.uniform(0, 6.3, 2)).astype(np.float32)
    table = _TABLE.copy()
    table[6:24, 62:74] = (230, 120, 20)
    y, x = (np.array([36, 32]) + path[:rows] * (12, 16)).T[..., None, None]
    hand = (9 - np.hypot(_ROWS - y, _COLUMNS - x)).clip(0, 1)[..., None]
    frames = table * (1 - hand) + hand * np.array([200, 205, 215]) + rng.normal(0, 1, (rows, HEIGHT, WIDTH, 1))
    return frames.clip(0, 255).astype(np.uint8)[np.arange(rows) // repeat * repeat], path[:rows], path[1:]


def save_encoder(folder, kind="resnet", **options):
    """Returns the model, which is saved in `folder` as transformers saves one."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 48, "patch_size": 8}
    if kind == "resnet":
        sizes = {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 1], "layer_type": "basic"}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes | options)).eval()
    with torch.no_grad():
        # Fresh normalisations and gains are identities, which would hide a mistake in copying them.
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += (0.5 if "running_var" in name else 0.2) * torch.rand_like(tensor)
    model.save_pretrained(folder)
    return model
