"""Tiny random models for the cues, so that tests run offline."""

from pathlib import Path

import pytest
import torch
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig, ResNetModel

TAGS = ("chair", "table", "stop sign", "cup")
REGION_WIDTH = 32
REGIONS = 4


def tiny_settings(folder):
    """Save a tiny detector and feature model under `folder`, and return the `CueExtractor` settings that use them.

    Every image gets `REGIONS` regions, six tags, and the nearest other image of the index as its reference.
    """
    detector, features = Path(folder, "tiny-detr"), Path(folder, "tiny-resnet")
    if not features.is_dir():
        shape = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
        config = DetrConfig(
            backbone_config=ResNetConfig(**shape, out_features=["stage2"]),
            d_model=REGION_WIDTH,
            num_queries=6,
            id2label=dict(enumerate(TAGS)),
            init_std=0.3,
            **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in _HALF.items()},
        )
        with torch.random.fork_rng():
            torch.manual_seed(0)
            DetrForObjectDetection(config).save_pretrained(detector)
            ResNetModel(ResNetConfig(**shape)).save_pretrained(features)
        for model in (detector, features):
            (model / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    return {
        "objects": {"model": str(detector), "size": 32, "max_regions": REGIONS, "threshold": 0.0},
        "reference": {"model": str(features), "size": 32, "threshold": -1.0},
    }


_HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}


@pytest.fixture(autouse=True)
def cue_cache(tmp_path_factory, monkeypatch):
    """Import this into a `conftest.py` to give each test a cue cache of its own."""
    folder = tmp_path_factory.mktemp("cue-cache")
    monkeypatch.setenv("QAVIT_CUE_CACHE", str(folder))
    return folder
