import numpy as np
import pytest
from PIL import Image

from qavit_hf.cues import CUES, Cue
from qavit_hf.cues.base import pack_json, unpack_json
from tests.tiny_cues import cue_cache, tiny_settings  # noqa: F401


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    return tiny_settings(tmp_path_factory.mktemp("cue-models"))


@pytest.fixture
def photo(tmp_path):
    """Save a smooth random picture, and return its path."""

    def save(seed, size=(96, 72)):
        path = tmp_path / f"photo{seed}.png"
        colours = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
        Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(path)
        return str(path)

    return save


@pytest.fixture
def size_cue(monkeypatch):
    """Add a cue named `size`, which lists the batches that it is given."""

    class SizeCue(Cue):
        defaults = {"unit": "px"}
        batches = []

        def analyse(self, images):
            self.batches.append(len(images))
            return [{"text": pack_json([f"{side} {self.settings['unit']}" for side in i.size])} for i in images]

        def read(self, record):
            return tuple(unpack_json(record["text"]))

    monkeypatch.setitem(CUES, "size", SizeCue)
    return SizeCue
