"""Pretrained hosts with fewer visual tokens, so that a study of several arms fits two cores."""

import hashlib
from pathlib import Path

import torch
from transformers import AutoImageProcessor, AutoProcessor, SiglipVisionModel

import qavit_hf
from qavit_hf.data.replacing import replacing

POOLED_AFTER, GRID = 9, 4


class PooledTrunk(torch.nn.Module):
    """A tower's embedding and lower layers, averaged down to a small grid. Every arm shares its outputs in `folder`."""

    def __init__(self, embeddings: torch.nn.Module, layers: torch.nn.ModuleList, folder: Path) -> None:
        super().__init__()
        self.embeddings, self.layers, self.folder = embeddings, layers, folder

    def forward(self, pixels: torch.Tensor, **_) -> torch.Tensor:
        return torch.stack([self.pooled(image) for image in pixels])

    @torch.no_grad()
    def pooled(self, image: torch.Tensor) -> torch.Tensor:
        file = self.folder / hashlib.sha256(image.float().contiguous().cpu().numpy()).hexdigest()
        if not file.exists():
            states = self.embeddings(image[None]).contiguous()
            for layer in self.layers:
                states = layer(states, None)
            grid = states[0].T.unflatten(1, (round(states.shape[1] ** 0.5), -1))
            with replacing(file) as scratch, open(scratch, "wb") as stream:
                torch.save(torch.nn.functional.adaptive_avg_pool2d(grid, GRID).flatten(1).T, stream)
        return torch.load(file).to(image)


def assemble_pooled(folder: Path, vision: str, **options) -> tuple:
    """`assemble` with a SigLIP whose top layers are the tower, and whose others are its embedding."""
    tower = SiglipVisionModel.from_pretrained(vision)
    layers = tower.encoder.layers
    tower.embeddings = PooledTrunk(tower.embeddings, layers[:POOLED_AFTER], folder)
    tower.encoder.layers = layers[POOLED_AFTER:]
    tower.config.num_hidden_layers -= POOLED_AFTER
    return qavit_hf.assemble(tower, image_processor=AutoImageProcessor.from_pretrained(vision), **options)


def smolvlm_processor(name: str, side: int):
    """A processor with tiles of `side` pixels. The tower spreads its positions over a tile of any size."""
    processor = AutoProcessor.from_pretrained(name)
    stock = processor.image_processor.max_image_size["longest_edge"]
    processor.image_processor.max_image_size["longest_edge"] = side
    processor.image_seq_len = processor.image_seq_len * side**2 // stock**2
    return processor
