"""A shorter way to the same scores, for an RSSM whose images are all made of whole tiles.

Laying out images costs a third of a batched step. So errors are taken between the networks' own normalised tiles,
and only once where the prior's mode is the posterior's. Pictures are drawn only for the rows in the input `drawn`.
"""

import torch
from torch import Tensor, nn

from offmap_models.networks.autoencoder import Scale
from offmap_models.networks.images import TILE, PatchDecoder, PatchEncoder
from offmap_models.scores.graph import ScoringGraph, latent_scores, patch_scores
from offmap_models.scores.graph_io import DRAWN, SIDES, observation_input
from offmap_models.scores.patches import PATCH_SIDE
from offmap_models.worlds.latent import distinct
from offmap_models.worlds.rssm import RSSM

_ACROSS = TILE // PATCH_SIDE


def takes_tiles(graph: ScoringGraph) -> bool:
    keys = graph.world.spaces.observations.values()
    tiled = all(key.kind == "image" and key.shape[0] % TILE == key.shape[1] % TILE == 0 for key in keys)
    # A subclass may override `step`, which `TileGraph` does not call.
    return tiled and type(graph.world) is RSSM and graph.world.config.images == "patch"


class _Image(nn.Module):
    def __init__(self, scale: Scale, encoder: PatchEncoder, decoder: PatchDecoder) -> None:
        super().__init__()
        self.scale, self.encoder, self.decoder = scale, encoder, decoder
        height, width, channels = scale.centre.shape
        self._grid, self.size = (height // TILE, width // TILE), height * width * channels
        self.centre = nn.Buffer(encoder.cut(scale.centre[None]).flatten())
        member = torch.eye(_ACROSS).repeat_interleave(PATCH_SIDE, 0)
        patches = torch.kron(member, member).repeat_interleave(channels, 0)
        self.averaging = nn.Buffer(patches / patches.sum(0) * scale.spread)

    def tiles(self, image: Tensor) -> Tensor:
        """[batch, size]."""
        return (self.encoder.cut(image).reshape(-1, self.size).float() - self.centre) * (1 / self.scale.spread)

    def patches(self, gaps: Tensor) -> Tensor:
        """The mean size of each patch's gaps, row by row as `PatchMeans` has them."""
        means = gaps.abs().reshape(-1, len(self.averaging)) @ self.averaging
        rows, columns = self._grid
        return means.reshape(-1, columns, _ACROSS, _ACROSS).transpose(1, 2).reshape(-1, rows * columns * _ACROSS**2)


class TileGraph(nn.Module):
    def __init__(self, graph: ScoringGraph) -> None:
        super().__init__()
        assert isinstance(graph.world, RSSM)
        self.graph, self.world, coders = graph, graph.world, graph.world.coders
        self.inputs = (*graph.inputs, DRAWN)
        parts = zip(coders.scales, coders.image_encoders, coders.image_decoders, strict=True)
        self._images = dict(zip(self.world.spaces.observations, (_Image(*part) for part in parts), strict=True))  # type: ignore[arg-type]
        self.images = nn.ModuleList(self._images.values())
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        state, action = self.graph.before(inputs)
        seen = {name: image.tiles(inputs[observation_input(i)]) for i, (name, image) in enumerate(self._images.items())}
        prepared = {name: seen[name].reshape(-1, len(image.averaging)) for name, image in self._images.items()}
        imagined, state, latents = self.world.infer(state, prepared, action, inputs.get("h"))
        both, differing, places = distinct(imagined, state)
        batch, size = state.shape[0], sum(image.size for image in self._images.values())
        maps, gaps, pictures = dict[str, Tensor](), [], []
        for name, image in self._images.items():
            decoded = image.decoder.tiles(both).reshape(-1, image.size)
            errors = image.patches(decoded - torch.cat([seen[name], seen[name].index_select(0, differing)]))
            maps |= {f"{name}.prior": errors.index_select(0, places), f"{name}.post": errors[:batch]}
            gap = (decoded[batch:] - decoded.index_select(0, differing)).abs().sum(1)
            gaps.append(gap * (image.scale.spread / size))
            rows = torch.cat([places.index_select(0, inputs[DRAWN]), inputs[DRAWN]])
            pictures.append(image.scale.undo(image.decoder.join(decoded.index_select(0, rows))))
        pp_mare = torch.cat([state.new_zeros(batch), sum(gaps[1:], gaps[0])]).index_select(0, places)
        scores = latent_scores(latents) | {"pp_mare": pp_mare} | patch_scores(maps)
        drawn = inputs[DRAWN].shape[0]
        sides = [each[drawn:] if side == "post" else each[:drawn] for side in SIDES for each in pictures]
        return state, torch.stack(list(scores.values()), 1), action, torch.cat(list(maps.values()), 1), *sides
