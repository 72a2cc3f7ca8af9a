"""Copying an encoder from a model hub or a folder into offmap's own modules, so that serving needs neither."""

import math
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from offmap.errors import InputError
from offmap_models.networks.encoders.resnet import STAGES, Block, Conv, ResNet, ResNetConfig
from offmap_models.networks.encoders.vit import ViT, ViTConfig

_VIT_LAYERS = 4
_M = TypeVar("_M", bound=nn.Module)


def fetch_encoder(name: str) -> tuple[ResNetConfig | ViTConfig, ResNet | ViT]:
    """`name` is a model hub's name, or a folder that transformers' `save_pretrained` wrote."""
    source = _load(name)
    convert = _resnet if source.config.model_type == "resnet" else _vit
    with torch.no_grad():
        try:
            config, encoder = convert(source)
            same = _agrees(encoder, source)
        except (ValueError, RuntimeError, AttributeError):
            same = False
    if not same:
        raise InputError(f"the encoder {name} is a variant of {source.config.model_type} that offmap cannot run")
    return config, encoder


def _load(name: str) -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise InputError("training on a real camera needs transformers: pip install 'offmap[robots]'") from error
    logging: Any = transformers.logging  # It has no annotations.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    folder = Path(name).expanduser()
    place = str(folder) if folder.is_dir() else name
    try:
        kind = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False).model_type
        if kind in ("resnet", "dinov2", "vit"):
            model, loading = transformers.AutoModel.from_pretrained(
                place, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
    except Exception as error:  # The hub's client, JSON and safetensors each raise their own kinds.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if folder.is_dir():
            raise InputError(f"{folder} holds no encoder that transformers can read: {cause}") from error
        raise InputError(
            f"the encoder {name} is no folder, and could not be downloaded ({cause}). On a machine with a network, "
            f"run `hf download {name} --local-dir FOLDER`, copy the folder here, and pass --encoder FOLDER"
        ) from error
    if kind not in ("resnet", "dinov2", "vit"):
        raise InputError(f"the encoder {name} is a {kind} model, but offmap takes resnet, dinov2 and vit")
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler")):
        raise InputError(f"the encoder {name} lacks the weights {missing[0]}")
    return model.eval()


def _parts(module: nn.Module, kind: type[_M]) -> list[_M]:
    """By type and order, because the names of the parts change between versions of transformers."""
    return [part for part in module.modules() if isinstance(part, kind)]


def _folded(module: nn.Module) -> list[nn.Conv2d]:
    pairs = zip(_parts(module, nn.Conv2d), _parts(module, nn.BatchNorm2d), strict=True)
    return [fuse_conv_bn_eval(conv, norm) for conv, norm in pairs]


def _described(module: nn.Module) -> list[Conv]:
    return [
        Conv(inputs=conv.in_channels, outputs=conv.out_channels, kernel=conv.kernel_size[0], stride=conv.stride[0])
        for conv in _parts(module, nn.Conv2d)
    ]


def _resnet(source: Any) -> tuple[ResNetConfig, ResNet]:
    stages = source.encoder.stages[:STAGES]
    blocks = [
        [Block(shortcut=next(iter(_described(b.shortcut)), None), convs=_described(b.layer)) for b in stage.layers]
        for stage in stages
    ]
    config = ResNetConfig(stem=_described(source.embedder)[0], stages=blocks)
    encoder = ResNet(config)
    for ours, theirs in zip(_parts(encoder, nn.Conv2d), _folded(source.embedder) + _folded(stages), strict=True):
        ours.load_state_dict(theirs.state_dict())
    return config, encoder


def _vit(source: Any) -> tuple[ViTConfig, ViT]:
    layers = _parts(source, nn.ModuleList)[0][:_VIT_LAYERS]
    positions = source.embeddings.position_embeddings
    config = ViTConfig(
        width=source.config.hidden_size,
        heads=source.config.num_attention_heads,
        hidden=_parts(layers[0], nn.Linear)[-1].in_features,
        layers=len(layers),
        patch=source.config.patch_size,
        positions=math.isqrt(positions.shape[1] - 1),
        epsilon=source.config.layer_norm_eps,
    )
    encoder = ViT(config)
    encoder.summary.copy_(source.embeddings.cls_token + positions[:, :1])
    encoder.positions.copy_(positions[:, 1:].transpose(1, 2).reshape(encoder.positions.shape))
    encoder.patches.load_state_dict(_parts(source.embeddings, nn.Conv2d)[0].state_dict())
    for layer, original in zip(encoder.layers, layers, strict=True):
        for kind in (nn.LayerNorm, nn.Linear):
            for ours, theirs in zip(_parts(layer, kind), _parts(original, kind), strict=True):
                ours.load_state_dict(theirs.state_dict())
        # DINOv2 multiplies each branch by a vector, which folds into the branch's last layer.
        gains = [weight for name, weight in original.named_parameters() if "layer_scale" in name]
        for last, gain in zip(("mix", "down"), gains, strict=False):
            layer.get_parameter(f"{last}.weight").mul_(gain[:, None])
            layer.get_parameter(f"{last}.bias").mul_(gain)
    return config, encoder


def _agrees(encoder: ResNet | ViT, source: Any) -> bool:
    """Whether the copy computes what the original does."""
    images = torch.randn(1, 3, 4 * encoder.cell, 4 * encoder.cell)
    expected: Tensor
    if isinstance(encoder, ResNet):
        expected = functional.avg_pool2d(source(images, output_hidden_states=True).hidden_states[STAGES], 2)
    else:
        resized = {"interpolate_pos_encoding": True} if source.config.model_type == "vit" else {}
        tokens = source(images, output_hidden_states=True, **resized).hidden_states[len(encoder.layers)][:, 1:]
        expected = functional.layer_norm(tokens, (encoder.width,)).transpose(1, 2).unflatten(2, (4, 4))
    found = encoder(images)[:, -expected.shape[1] :]
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-2, atol=1e-2)
