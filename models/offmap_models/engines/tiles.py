"""A faster graph with the same outputs, for an RSSM whose images are all made of whole tiles.

Laying out images costs a third of a batched step. So errors are computed in the networks' own tile order,
and only once where the prior's mode is the posterior's. Pictures are made only for the rows in the input `drawn`.
"""

from copy import deepcopy

import torch
from torch import Tensor, nn

from offmap_models.networks.autoencoder import Scale
from offmap_models.networks.images import TILE, PatchDecoder, PatchEncoder
from offmap_models.scores.graph import ScoringGraph, latent_scores, patch_scores
from offmap_models.scores.graph_io import DRAWN, observation_input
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
    """One image's layers. It rescales `encoder` in place, to take tiles in grey levels.

    The decoder's bias joins the mean image, and the scale joins the weights. That saves passes over the pixels: one
    subtraction prepares a tile, and one matrix product both decodes it and subtracts what was seen.
    """

    def __init__(self, scale: Scale, encoder: PatchEncoder, decoder: PatchDecoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        height, width, channels = scale.centre.shape
        self._grid, self.size = (height // TILE, width // TILE), height * width * channels
        self.offset = nn.Buffer((encoder.cut(scale.centre[None]) + scale.spread * decoder.tile.bias).flatten())
        self.to_pixels = nn.Buffer(scale.spread * decoder.tile.weight.T)
        weight, bias = encoder.tile[0].parameters()
        bias.add_(weight @ decoder.tile.bias)
        weight.div_(scale.spread)
        member = torch.eye(_ACROSS).repeat_interleave(PATCH_SIDE, 0)
        patches = torch.kron(member, member).repeat_interleave(channels, 0)
        self.averaging = nn.Buffer(patches / patches.sum(0))

    def as_tiles(self, rows: Tensor) -> Tensor:
        """From [batch, size] to [batch x tiles, a tile's values]."""
        return rows.reshape(-1, len(self.averaging))

    def prepare(self, image: Tensor) -> Tensor:
        """[batch, size], tile by tile."""
        return self.encoder.cut(image).reshape(-1, self.size).float() - self.offset

    def errors(self, codes: Tensor, seen: Tensor) -> Tensor:
        """Seen minus decoded, [batch, size]."""
        tiles = torch.addmm(self.as_tiles(seen), codes.reshape(-1, len(self.to_pixels)), -self.to_pixels)
        return tiles.reshape(-1, self.size)

    def patch_means(self, errors: Tensor) -> Tensor:
        return self.as_tiles(errors.abs()) @ self.averaging

    def patches(self, means: Tensor) -> Tensor:
        """From tile order to the order of `PatchMeans`, row by row."""
        rows, columns = self._grid
        return means.reshape(-1, columns, _ACROSS, _ACROSS).transpose(1, 2).reshape(-1, rows * columns * _ACROSS**2)


class TileGraph(nn.Module):
    def __init__(self, graph: ScoringGraph) -> None:
        super().__init__()
        world = deepcopy(graph.world)
        assert isinstance(world, RSSM)
        self.graph, self.world, coders = graph, world, world.coders
        self.inputs = (*graph.inputs, DRAWN)
        parts = zip(coders.scales, coders.image_encoders, coders.image_decoders, strict=True)
        self._images = dict(zip(self.world.spaces.observations, (_Image(*part) for part in parts), strict=True))  # type: ignore[arg-type]
        self.images = nn.ModuleList(self._images.values())
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        state, action = self.graph.before(inputs)
        frames = [inputs[observation_input(i)] for i in range(len(self._images))]
        seen = {name: image.prepare(frame) for (name, image), frame in zip(self._images.items(), frames, strict=True)}
        prepared = {name: image.as_tiles(seen[name]) for name, image in self._images.items()}
        imagined, state, latents = self.world.infer(state, prepared, action, inputs.get("h"))
        both, differing, places = distinct(imagined, state)
        batch, size, drawn = state.shape[0], sum(image.size for image in self._images.values()), inputs[DRAWN]
        maps, gaps, expected, reconstructed = dict[str, Tensor](), [], [], []
        for name, image in self._images.items():
            codes = image.decoder.spread(both)
            post = image.errors(codes[:batch], seen[name])
            prior = image.errors(codes[batch:], seen[name].index_select(0, differing))
            patches = image.patches(torch.cat([image.patch_means(post), image.patch_means(prior)]))
            maps |= {f"{name}.prior": patches.index_select(0, places), f"{name}.post": patches[:batch]}
            gaps.append((prior - post.index_select(0, differing)).abs().sum(1) / size)
            rows = torch.cat([places.index_select(0, drawn), drawn])
            tiles = codes.index_select(0, rows).reshape(-1, len(image.to_pixels)) @ image.to_pixels
            pictures = image.decoder.join(tiles.reshape(-1, image.size) + image.offset)
            expected.append(pictures[: drawn.shape[0]])
            reconstructed.append(pictures[drawn.shape[0] :])
        pp_mare = torch.cat([state.new_zeros(batch), sum(gaps[1:], gaps[0])]).index_select(0, places)
        scores = torch.stack(list((latent_scores(latents) | {"pp_mare": pp_mare} | patch_scores(maps)).values()), 1)
        return state, scores, action, torch.cat(list(maps.values()), 1), *expected, *reconstructed
