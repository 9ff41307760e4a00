"""Checkpoints of format version 1, saved by release 0.1, must go on giving the same outputs."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor

from tests.fixtures.make_format_1 import HOST, REVISION, outputs

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.mark.parametrize("form", ["full", "small"])
def test_format_1_still_opens(form, tmp_path):
    shutil.copytree(FIXTURE / "host", tmp_path / f"models--{HOST.replace('/', '--')}/snapshots/{REVISION}")
    model = AutoModel.from_pretrained(FIXTURE / form, cache_dir=tmp_path, local_files_only=True)
    found = outputs(model, AutoProcessor.from_pretrained(FIXTURE / form), FIXTURE / "picture.png")
    assert model.config.format_version == 1
    torch.testing.assert_close(found, load_file(FIXTURE / f"{form}-outputs.safetensors"), rtol=1e-4, atol=1e-4)
