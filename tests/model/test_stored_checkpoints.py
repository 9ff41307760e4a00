"""Trained checkpoints of each host family give the outputs that the release which saved them gave.

The fixtures stand for files that users hold. Never regenerate them.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor

from tests.tiny import tiny_batch

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1/hosts"


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir() if path.is_dir()))
@torch.no_grad()
def test_stored_checkpoint_gives_its_stored_outputs(name):
    model, processor = AutoModel.from_pretrained(FIXTURES / name), AutoProcessor.from_pretrained(FIXTURES / name)
    outputs = model(**tiny_batch(processor, [["red", "blue sign"], "is 3", ["red"]]))
    beams = model.generate(**tiny_batch(processor, None), max_new_tokens=3, num_beams=2)
    actual = {"logits": outputs.logits[:, -2:], "loss": outputs.loss, "beams": beams}
    torch.testing.assert_close(actual, load_file(FIXTURES / f"{name}-outputs.safetensors"), rtol=1e-4, atol=1e-4)
