"""sheeprl's DreamerV2, DreamerV3 and DreamerV3.5, and the Plan2Explore runs built on the first two."""

import math
from typing import Any, Literal

from offmap.spaces import Actions, Key, Spaces
from offmap_models.importers import stages
from offmap_models.importers.conversion import Conversion
from offmap_models.importers.environment import ActionEvidence, Environment, unit_actions
from offmap_models.importers.settings import Flags, Settings
from offmap_models.importers.stages import Stages, Style, torch_activation
from offmap_models.importers.weights import Unit, Unsupported, Weights

_VERSIONS = {"dreamer_v2": "2", "p2e_dv2": "2", "dreamer_v3": "3", "p2e_dv3": "3", "dreamer_v3_5": "3.5"}
_NORMS: dict[str, Literal["layer", "rms"]] = {"LayerNorm": "layer", "LayerNormChannelLast": "layer", "RMSNorm": "rms"}
_WORLD = "algo.world_model"
_CORE = "rssm.recurrent_model"
_IMAGE_DECODER = "observation_model.cnn_decoder"
_VECTOR_DECODER = "observation_model.mlp_decoder"


class _Run:
    def __init__(self, checkpoint: dict[Any, Any], settings: Settings) -> None:
        self.settings = settings
        self.name = settings.need("algo.name", str)
        version = _VERSIONS.get(self.name.removesuffix("_exploration").removesuffix("_finetuning"))
        if version is None:
            raise Unsupported(f"sheeprl's {self.name!r} is none of {', '.join(_VERSIONS)}")
        self.version = version
        self.weights = Weights(checkpoint["world_model"])
        self.policy = Weights(checkpoint.get("actor", checkpoint.get("actor_task", {})))

    def style(self, part: str, activation: str | None, norm: str = "layer_norm") -> Style:
        """`activation` and `norm` name settings of `part`. The recurrent model's activation cannot be set."""
        need = self.settings.need
        if self.version == "3.5":
            return Style(torch_activation(need("algo.dense_act", str)), "rms", need("algo.norm_eps", float))
        fixed = "elu" if self.version == "2" else "silu"
        function = torch_activation(need(f"{_WORLD}.{part}.{activation}", str)) if activation else fixed
        if self.version == "2":
            # Release 0.8.0 changed the epsilon, and added this setting.
            return Style(function, "layer", 1e-3 if self.settings.has("algo.compile") else 1e-5)
        where = f"{_WORLD}.{part}.{norm}"
        kind = need(f"{where}.cls", str).rpartition(".")[2]
        if kind == "Identity":
            return Style(function)
        if kind not in _NORMS or not self.settings.get(f"{where}.kw.elementwise_affine", bool, True):
            raise Unsupported(f"the norm {kind!r} of {where} is unknown, or has no weights")
        default_epsilon = 1e-5 if _NORMS[kind] == "layer" else 2.0**-23
        return Style(function, _NORMS[kind], self.settings.get(f"{where}.kw.eps", float, default_epsilon))

    def keys(self, kind: str, side: str) -> list[str]:
        return self.settings.get(f"algo.{kind}_keys.{side}", list[str], [])


def convert(checkpoint: dict[Any, Any], settings: Settings, flags: Flags) -> tuple[Conversion, Spaces]:
    run = _Run(checkpoint, settings)
    conversion, action_width = _dynamics(run)
    _training(run, conversion)
    environment = _environment(settings, flags)
    keys = _images(run, conversion, environment) | _vectors(run, conversion, environment)
    conversion.config["decoded"] = run.keys("cnn", "decoder") + run.keys("mlp", "decoder")
    run.weights.refuse_unread("encoder|rssm|observation_model")
    return conversion, Spaces(keys, _actions(run, action_width, environment))


def _dynamics(run: _Run) -> tuple[Conversion, int]:
    weights, need = run.weights, run.settings.need
    conversion = Conversion(
        f"sheeprl {run.name}",
        weights.some("rssm.transition_model.*"),
        run.style("transition_model", "dense_act"),
        groups=need(f"{_WORLD}.stochastic_size", int),
        classes=need(f"{_WORLD}.discrete_size", int),
        unimix=0 if run.version == "2" else need("algo.unimix" if run.version == "3" else f"{_WORLD}.unimix", float),
    )
    conversion.start_from(weights.tensor("rssm.initial_recurrent_state"))
    conversion.posterior(
        weights.some("rssm.representation_model.*"),
        run.style("representation_model", "dense_act"),
        sees_h=not run.settings.get(f"{_WORLD}.decoupled_rssm", bool),
    )
    style = run.style("recurrent_model", None)
    if run.version != "3.5":
        gates = weights.one(f"{_CORE}.rnn.linear", f"{_CORE}.rnn.layer_norm")
        return conversion, conversion.plain_core(weights.one(f"{_CORE}.mlp.*"), gates, style)
    deter, stoch, action = (
        weights.one(f"{_CORE}.{name}_projection.*") for name in ("recurrent", "stochastic", "action")
    )
    layers = weights.some(f"{_CORE}.hidden.*", f"{_CORE}.gates")
    return conversion, conversion.block_core(deter, stoch, action, layers, style)


def _training(run: _Run, conversion: Conversion) -> None:
    get = run.settings.get
    free_nats, scale = get(f"{_WORLD}.kl_free_nats", float, 1), get(f"{_WORLD}.kl_regularizer", float, 1)
    if run.version == "2":
        balance = get(f"{_WORLD}.kl_balancing_alpha", float, 0.8)
        conversion.train_like(scale * balance, scale * (1 - balance), free_nats)
    else:
        names = f"{_WORLD}.kl_" if run.version == "3" else "algo.loss_scales."
        dynamics, representation = get(f"{names}dynamic", float, 1), get(f"{names}representation", float, 0.1)
        conversion.train_like(scale * dynamics / 2, scale * representation / 2, free_nats)


def _environment(settings: Settings, flags: Flags) -> Environment:
    """Only a plain `gymnasium.make` is known to leave the environment's spaces as they are."""
    name, wrapper = settings.get("env.id", str), settings.get("env.wrapper", dict[str, Any], {})
    if wrapper.get("_target_") == "gymnasium.make":
        return Environment(flags, settings, str(wrapper.get("id")), wrapper)
    known = str(wrapper.get("_target_")).endswith(("AtariPreprocessing", "DMCWrapper", "CrafterWrapper"))
    return Environment(flags, settings, aliases=[name] if known else [])


def _actions(run: _Run, width: int, environment: Environment) -> Actions:
    heads = [unit.outputs for unit in run.policy.units(r"mlp_heads\.\d+")]
    if sum(heads) == width:
        return environment.actions(ActionEvidence(width, "discrete", heads))
    evidence = ActionEvidence(width, "continuous" if heads else None)
    if not run.settings.get("algo.normalize_actions", bool):
        unscaled = unit_actions(width, bounded=False)
        actions = environment.actions(evidence, unscaled if heads else None)
        return actions if actions.kind == "discrete" else unscaled
    control_suite = run.settings.get("env.wrapper._target_", str, "").endswith("DMCWrapper")
    return environment.actions(evidence, unit_actions(width, bounded=True) if control_suite else None)


def _vectors(run: _Run, conversion: Conversion, environment: Environment) -> dict[str, Key]:
    if not (names := run.keys("mlp", "encoder")):
        return {}
    encoder, heads = run.weights.units("encoder.mlp_encoder.*"), run.weights.units(f"{_VECTOR_DECODER}.heads.*")
    trunk = run.weights.units(f"{_VECTOR_DECODER}.model.*")
    style = run.style("encoder", "dense_act", "mlp_layer_norm")
    conversion.stacks["coders.vector_encoder"] = stages.hidden(encoder, style)
    conversion.vector_decoder(trunk, heads, run.style("observation_model", "dense_act", "mlp_layer_norm"))
    symlog = run.version != "2"
    conversion.config["symlog_outputs"] = symlog
    conversion.config["symlog_inputs"] = run.settings.get(f"{_WORLD}.encoder.symlog_inputs", bool, symlog)
    decoded = {name: head.outputs for name, head in zip(run.keys("mlp", "decoder"), heads, strict=True)}
    widths = environment.vector_widths(names, decoded, encoder[0].inputs if encoder else sum(decoded.values()))
    return {name: Key("vector", (width,)) for name, width in widths.items()}


def _images(run: _Run, conversion: Conversion, environment: Environment) -> dict[str, Key]:
    if not (names := run.keys("cnn", "encoder")):
        return {}
    side, units = run.settings.need("env.screen_size", int), run.weights.some("encoder.cnn_encoder.*")
    if run.version == "3.5":
        layers = [stages.conv(unit, 1) + stages.operation("max_pool") for unit in units]
    else:
        layers = [stages.plain_conv(unit, 2, 0 if run.version == "2" else 1) for unit in units]
    encoder = stages.chain(layers, units, run.style("encoder", "cnn_act", "cnn_layer_norm"))
    conversion.stacks["coders.image_encoder"] = encoder + stages.operation("flatten")
    if run.keys("cnn", "decoder"):
        style = run.style("observation_model", "cnn_act", "cnn_layer_norm")
        decoder = _upsampling_decoder if run.version == "3.5" else _transposed_decoder
        conversion.stacks["coders.image_decoder"] = decoder(run, conversion, style)
    shape = (side, side, units[0].inputs // len(names))
    return {name: Key("image", shape, _source_shape(name, shape, environment)) for name in names}


def _source_shape(name: str, shape: tuple[int, ...], environment: Environment) -> tuple[int, ...] | None:
    """sheeprl shrinks a plain environment's frames itself, so the model must too."""
    shapes = environment.shapes() if environment.recorded else {}
    source = shapes.get(name, shapes.get("", ()))
    return source if len(source) == 3 and source[2] == shape[2] and source != shape else None


def _transposed_decoder(run: _Run, conversion: Conversion, style: Style) -> Stages:
    spread, *units = run.weights.some(f"{_IMAGE_DECODER}.*")
    conversion.config["pixel_offset"] = 0.5
    layers = [stages.plain_conv(unit, 2, 0 if run.version == "2" else 1, transposed=True) for unit in units]
    maps = _square_maps(spread, len(units[0].weight))
    return stages.linear(spread.rolled(conversion.deter)) + maps + stages.chain(layers, units, style, plain_last=True)


def _upsampling_decoder(run: _Run, conversion: Conversion, style: Style) -> Stages:
    units = run.weights.units(f"{_IMAGE_DECODER}.model.*")
    projections = ("latent_projection", "stochastic_projection.*", "projection_norm.*")
    spread = run.weights.units(*(f"{_IMAGE_DECODER}.{name}" for name in projections))
    if from_deter := run.weights.units(f"{_IMAGE_DECODER}.recurrent_projection"):
        parts = (conversion.deter, stages.linear(from_deter[0])), (conversion.stoch, stages.mlp(spread, style))
        start = stages.fork("add", *parts)
    else:
        start = stages.linear(spread[0].rolled(conversion.deter))
    start += _square_maps(spread[-1], units[0].inputs) + style.after(spread[-1])
    layers = [stages.operation("upsample") + stages.conv(unit, 1) for unit in units]
    return start + stages.chain(layers, units, style, plain_last=True) + stages.operation("sigmoid")


def _square_maps(spread: Unit, channels: int) -> Stages:
    side = math.isqrt(spread.outputs // channels)
    return stages.unflatten(channels, side, side)
