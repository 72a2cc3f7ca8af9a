"""NM512/dreamerv3-torch. Its runs save no config, so whatever the weights do not show has to be stated."""

import math
import re
from typing import Any

from offmap.errors import InputError
from offmap.spaces import Key, Spaces
from offmap_models.importers import stages
from offmap_models.importers.conversion import Conversion
from offmap_models.importers.environment import ActionEvidence, Environment, Shapes
from offmap_models.importers.settings import Flags, Settings
from offmap_models.importers.stages import Style, torch_activation
from offmap_models.importers.weights import Unsupported, Weights, channels_first

DEFAULTS = {
    "dyn_discrete": 32,
    "dyn_rec_depth": 1,
    "unimix_ratio": 0.01,
    "act": "SiLU",
    "encoder.act": "SiLU",
    "decoder.act": "SiLU",
    "symlog_inputs": True,
    "cnn_sigmoid": False,
    "vector_dist": "symlog_mse",
}
_DYNAMICS, _ENCODER, _DECODER = "_wm.dynamics", "_wm.encoder", "_wm.heads.decoder"
_VECTOR_DISTRIBUTIONS = ("symlog_mse", "normal", "normal_std_fixed")


def convert(checkpoint: dict[Any, Any], settings: Settings, flags: Flags) -> tuple[Conversion, Spaces]:
    weights = Weights(checkpoint["agent_state_dict"])
    prior = weights.some(f"{_DYNAMICS}._img_out_layers.*", f"{_DYNAMICS}._imgs_stat_layer")
    _require_settings(weights, settings)
    style = _style(settings, "act")
    conversion = Conversion(
        "NM512/dreamerv3-torch",
        prior,
        style,
        groups=settings.get("dyn_stoch", int),
        classes=settings.need("dyn_discrete", int),
        unimix=settings.need("unimix_ratio", float),
    )
    conversion.train_like(0.5 / 2, 0.1 / 2, free_nats=1)
    conversion.config["core_repeats"] = settings.need("dyn_rec_depth", int)
    conversion.start_from(weights.tensor(f"{_DYNAMICS}.W"))
    conversion.posterior(weights.some(f"{_DYNAMICS}._obs_out_layers.*", f"{_DYNAMICS}._obs_stat_layer"), style)
    gates = weights.one(f"{_DYNAMICS}._cell.*").rolled(conversion.deter)
    action_width = conversion.plain_core(weights.one(f"{_DYNAMICS}._img_in_layers.*"), gates, style)
    environment = Environment(flags, settings)
    conversion.config["decoded"] = []
    keys = _image(weights, settings, conversion) | _vectors(weights, environment, conversion)
    weights.refuse_unread(f"{_DYNAMICS}|{_ENCODER}|{_DECODER}")
    # A learned deviation shows that the actions are continuous. Its absence shows nothing.
    evidence = ActionEvidence(action_width, "continuous" if weights.modules("_task_behavior.actor.std_layer") else None)
    return conversion, Spaces(keys, environment.actions(evidence))


def _require_settings(weights: Weights, settings: Settings) -> None:
    """Names all the missing settings in one error."""
    needed = ["dyn_discrete", "dyn_rec_depth", "unimix_ratio", "act"]
    uses = {"symlog_inputs": f"{_ENCODER}._mlp", "cnn_sigmoid": f"{_DECODER}._cnn", "vector_dist": f"{_DECODER}._mlp"}
    needed += [name for name, part in uses.items() if weights.modules(f"{part}.*")]
    if missing := [name for name in needed if not settings.has(name)]:
        raise InputError(
            f"dreamerv3-torch saves no config, so this run does not record {', '.join(missing)}: "
            "give each with --set NAME=VALUE, and --defaults for those left as the framework has them"
        )


def _style(settings: Settings, name: str) -> Style:
    activation = settings.get(name, str) or settings.need("act", str)
    return Style(torch_activation(activation), "layer", settings.get("norm_eps", float, 1e-3))


def _image(weights: Weights, settings: Settings, conversion: Conversion) -> dict[str, Key]:
    if not (units := weights.units(f"{_ENCODER}._cnn.*")):
        return {}
    encoder = stages.chain([stages.conv(unit, 2) for unit in units], units, _style(settings, "encoder.act"))
    conversion.stacks["coders.image_encoder"] = encoder + stages.operation("flatten")
    shape = None
    if decoder := weights.units(f"{_DECODER}._cnn._linear_layer", f"{_DECODER}._cnn.layers.*"):
        spread, *ups = decoder
        channels = len(ups[0].weight)
        side = math.isqrt(spread.outputs // channels)
        shape = (side << len(ups), side << len(ups), units[0].inputs)
        spread = spread.rolled(conversion.deter).reordered(channels_first(side, side, channels))
        layers = [stages.conv(unit, 2, (unit.weight.shape[-1] - 1) // 2, transposed=True) for unit in ups]
        sigmoid = settings.need("cnn_sigmoid", bool)
        conversion.stacks["coders.image_decoder"] = [
            *stages.linear(spread),
            *stages.unflatten(channels, side, side),
            *stages.chain(layers, ups, _style(settings, "decoder.act"), plain_last=True),
            *(stages.operation("sigmoid") if sigmoid else []),
        ]
        conversion.config["pixel_offset"] = 0.0 if sigmoid else 0.5
        conversion.config["decoded"].append("image")
    shapes = settings.get("image_keys", Shapes) or ({"image": shape} if shape else settings.need("image_keys", Shapes))
    if list(shapes) != ["image"]:
        raise Unsupported('dreamerv3-torch scales only the key "image", so it must be the only image')
    return {"image": Key("image", shapes["image"])}


def _vectors(weights: Weights, environment: Environment, conversion: Conversion) -> dict[str, Key]:
    settings = environment.settings
    found = weights.modules(rf"{_DECODER}._mlp.mean_layer\.(.+)")
    heads = {match[1]: weights.one(re.escape(match[0])) for match in found}
    # A pattern such as '.*' makes the decoder predict these too, though the encoder never sees them.
    heads = {name: head for name, head in heads.items() if name != "reward" and not name.startswith("log_")}
    trunk = weights.units(f"{_DECODER}._mlp.layers.*")
    if not (encoder := weights.units(f"{_ENCODER}._mlp.*")):
        return {}
    names = list(settings.get("vector_keys", Shapes) or heads)
    heads = {name: head for name, head in heads.items() if name in names}
    widths = environment.vector_widths(names, {name: head.outputs for name, head in heads.items()}, encoder[0].inputs)
    conversion.stacks["coders.vector_encoder"] = stages.hidden(encoder, _style(settings, "encoder.act"))
    conversion.config["symlog_inputs"] = settings.need("symlog_inputs", bool)
    if heads:
        if (distribution := settings.need("vector_dist", str)) not in _VECTOR_DISTRIBUTIONS:
            raise Unsupported(f"vector_dist is {distribution!r}, and none of {', '.join(_VECTOR_DISTRIBUTIONS)}")
        conversion.vector_decoder(trunk, list(heads.values()), _style(settings, "decoder.act"))
        conversion.stacks["coders.vector_decoder"] += stages.operation("tanh") * (distribution == "normal")
        conversion.config["symlog_outputs"] = distribution == "symlog_mse"
        conversion.config["decoded"] += heads
    return {name: Key("vector", (width,)) for name, width in widths.items()}
