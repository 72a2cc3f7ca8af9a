"""danijar/dreamerv3, in JAX. Its maps are channels last, and it orders keys by name."""

import math
import re
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from offmap.errors import InputError
from offmap.spaces import Key, Spaces
from offmap_models.importers import stages
from offmap_models.importers.conversion import Conversion
from offmap_models.importers.environment import ActionEvidence, Environment, Shapes
from offmap_models.importers.settings import Flags, Settings
from offmap_models.importers.stages import Stages, Style, jax_activation
from offmap_models.importers.weights import Unit, Unsupported, Weights, channels_first

_DYNAMICS, _ENCODER, _DECODER = "agent.dyn.rssm", "agent.enc.simple", "agent.dec.simple"
_LEAVES = {"kernel": "weight", "scale": "weight", "shift": "bias"}


def convert(checkpoint: dict[Any, Any], settings: Settings, flags: Flags) -> tuple[Conversion, Spaces]:
    for part, known in (("dyn", "rssm"), ("enc", "simple"), ("dec", "simple")):
        if (kind := settings.need(f"agent.{part}.typ", str)) != known:
            raise Unsupported(f"agent.{part}.typ is {kind!r}, not {known}")
    weights = Weights(dict(_as_torch(str(name), tensor) for name, tensor in checkpoint["params"].items()))
    style = _style(settings, _DYNAMICS)
    conversion = Conversion(
        "danijar/dreamerv3",
        weights.some(r"dyn/prior\d+(norm)?", "dyn/priorlogit"),
        style,
        groups=settings.need(f"{_DYNAMICS}.stoch", int),
        classes=settings.need(f"{_DYNAMICS}.classes", int),
        unimix=settings.need(f"{_DYNAMICS}.unimix", float),
    )
    dynamics, representation = (settings.need(f"agent.loss_scales.{name}", float) for name in ("dyn", "rep"))
    conversion.train_like(dynamics / 2, representation / 2, settings.need(f"{_DYNAMICS}.free_nats", float))
    deter, stoch, action = (weights.one(f"dyn/dynin{index}(norm)?") for index in range(3))
    action_width = conversion.block_core(deter, stoch, action, weights.some("dyn/dynhid.*", "dyn/dyngru"), style)
    sees_h = not settings.need(f"{_DYNAMICS}.absolute", bool)
    conversion.posterior(weights.some(r"dyn/obs\d+(norm)?", "dyn/obslogit"), style, sees_h=sees_h)
    suite, _, name = (task := settings.get("task", str, "")).partition("_")
    environment = Environment(flags, settings, {"gym": name, "dmc": task}.get(suite), aliases=[task])
    vectors = _vectors(weights, settings, conversion)
    keys = _images(weights, environment, conversion, vectors) | vectors
    conversion.config["decoded"] = list(keys)
    weights.refuse_unread("(enc|dyn|dec)/")
    return conversion, Spaces(keys, environment.actions(_action_evidence(weights, action_width)))


def _as_torch(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    module, _, leaf = name.rpartition("/")
    if leaf == "kernel" and tensor.ndim in (2, 4):
        tensor = tensor.T if tensor.ndim == 2 else tensor.permute(3, 2, 0, 1)
    return f"{module}.{_LEAVES.get(leaf, leaf)}", tensor


def _style(settings: Settings, part: str) -> Style:
    norm = settings.need(f"{part}.norm", str)
    if not (match := re.fullmatch(r"(rms|layer|none)(?:1em(\d\d?))?", norm)):
        raise Unsupported(f"the norm {norm!r} is unknown")
    kind: Literal["layer", "rms"] = "layer" if match[1] == "layer" else "rms"
    return Style(jax_activation(settings.need(f"{part}.act", str)), kind, 10.0 ** -int(match[2] or 4))


def _action_evidence(weights: Weights, width: int) -> ActionEvidence:
    classes = [weights.one(re.escape(name)).outputs for name in sorted(m[0] for m in weights.modules("pol/.*/logits"))]
    continuous = bool(weights.modules("pol/.*/mean"))
    if classes and continuous:
        raise Unsupported("its actions are partly discrete and partly continuous")
    return ActionEvidence(width, "discrete" if classes else "continuous" if continuous else None, classes)


def _vectors(weights: Weights, settings: Settings, conversion: Conversion) -> dict[str, Key]:
    keys, heads = {}, []
    for match in sorted(weights.modules("dec/vec/(.+)/(pred|logits)"), key=lambda match: match[1]):
        heads.append(head := weights.one(re.escape(match[0])))
        discrete = match[2] == "logits"
        keys[match[1]] = Key("discrete", (), classes=head.outputs) if discrete else Key("vector", (head.outputs,))
    conversion.stacks["coders.vector_encoder"] = stages.hidden(weights.units("enc/mlp.*"), _style(settings, _ENCODER))
    conversion.vector_decoder(weights.units("dec/mlp/.*"), heads, _style(settings, _DECODER))
    conversion.config["symlog_inputs"] = settings.need(f"{_ENCODER}.symlog", bool)
    conversion.config["symlog_outputs"] = settings.get(f"{_DECODER}.symlog", bool, True)
    return keys


def _images(
    weights: Weights, environment: Environment, conversion: Conversion, vectors: dict[str, Key]
) -> dict[str, Key]:
    if not (units := weights.units("enc/cnn.*")):
        return {}
    settings = environment.settings
    outer, strided = (settings.need(f"{_ENCODER}.{name}", bool) for name in ("outer", "strided"))
    layers = [
        stages.conv(unit, 2) if strided else stages.conv(unit, 1) + stages.operation("max_pool") for unit in units
    ]
    if outer:
        layers[0] = stages.conv(units[0], 1)
    encoder = stages.chain(layers, units, _style(settings, _ENCODER))
    conversion.stacks["coders.image_encoder"] = encoder + stages.operation("flatten")
    vector_encoder = weights.units("enc/mlp.*")
    from_vectors = vector_encoder[-1].outputs if vector_encoder else sum(key.width for key in vectors.values())
    shrink, channels = 1 << (len(units) - outer), units[-1].outputs
    area = (conversion.config["embedding_size"] - from_vectors) // channels * shrink**2
    shapes = _image_shapes(environment, area, units[0].inputs)
    height, width, _ = next(iter(shapes.values()))
    # The embedding there is [vectors, maps channels last], and here [maps channels first, vectors].
    maps = from_vectors + channels_first(height // shrink, width // shrink, channels)
    order = torch.cat([maps, torch.arange(from_vectors)])
    conversion.tensors["post_from_embedding.weight"] = conversion.tensors["post_from_embedding.weight"][:, order]
    conversion.stacks["coders.image_decoder"] = _image_decoder(weights, settings, conversion, height, width)
    return {name: Key("image", shapes[name]) for name in sorted(shapes)}


def _image_shapes(environment: Environment, area: int, channels: int) -> Shapes:
    """The weights show only the images' area and their channels together. Every suite there has the key "image"."""

    def fit(shapes: Shapes) -> bool:
        sized = all(len(shape) == 3 and shape[0] * shape[1] == area for shape in shapes.values())
        return sized and sum(shape[2] for shape in shapes.values()) == channels

    settings, side = environment.settings, math.isqrt(area)
    suite = settings.get("task", str, "").partition("_")[0]
    size = settings.get(f"env.{suite}.size", tuple[int, int], (side, side))
    if stated := settings.get("image_keys", Shapes):
        candidates: list[Shapes] = [stated]
    else:
        seen: Shapes = {name or "image": shape for name, shape in environment.shapes().items() if len(shape) == 3}
        candidates = [seen, {"image": (*size, channels)}]
    if shapes := next(filter(fit, candidates), None):
        return shapes
    raise InputError(
        f"the run does not record the shapes of its images, which have {area} pixels and {channels} channels in all: "
        "give --set image_keys='{KEY: [HEIGHT, WIDTH, CHANNELS], ...}'"
    )


def _image_decoder(weights: Weights, settings: Settings, conversion: Conversion, height: int, width: int) -> Stages:
    outer, strided = (settings.need(f"{_DECODER}.{name}", bool) for name in ("outer", "strided"))
    style = _style(settings, _DECODER)
    units = [*reversed(weights.units("dec/conv.*")), weights.one("dec/imgout")]
    shrink, channels = 1 << (len(units) - outer), units[0].inputs
    height, width = height // shrink, width // shrink
    from_deter = weights.one("dec/sp0")
    from_deter = from_deter.reordered(channels_first(height, width, channels // from_deter.blocks))
    *trunk, spread = weights.some("dec/sp1(norm)?", "dec/sp2", "dec/spnorm")
    from_stoch = stages.mlp([*trunk, spread.reordered(channels_first(height, width, channels))], style)
    layers = [_doubling(unit) if strided else stages.operation("upsample") + stages.conv(unit, 1) for unit in units]
    if outer:
        layers[-1] = stages.conv(units[-1], 1)
    return [
        *stages.fork("add", (conversion.deter, stages.linear(from_deter)), (conversion.stoch, from_stoch)),
        *stages.unflatten(channels, height, width),
        *style.after(spread),
        *stages.chain(layers, units, style, plain_last=True),
        *stages.operation("sigmoid"),
    ]


def _doubling(unit: Unit) -> Stages:
    """A SAME convolution over a map with zeros at its even places is a transposed one with the kernel mirrored."""
    mirrored = replace(unit, weight=unit.weight.flip(2, 3).transpose(0, 1))
    return stages.conv(mirrored, 2, unit.weight.shape[-1] // 2 - 1, transposed=True)
