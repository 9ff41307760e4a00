import random

import datasets
import pytest
import torch
from accelerate import cpu_offload

from qavit_hf.data import load_examples
from qavit_hf.fingerprint import (
    checksum_weights,
    fingerprint_processor,
    hash_images,
    hash_tensors,
    load_offloaded_tensors,
)
from tests.tiny import picture, tiny_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_every_value_changes_the_digest(dtype, monkeypatch):
    monkeypatch.setattr("qavit_hf.fingerprint._CHUNK_ELEMENTS", 1000)
    tensor = torch.zeros(50, 101, dtype=dtype)
    digests = {hash_tensors([("weight", tensor)])}
    for index in [0, 5049, *random.Random(0).sample(range(1, 5049), 48)]:
        digests.add(hash_tensors([("weight", tensor.flatten().index_fill(0, torch.tensor(index), 1).view(50, 101))]))
    assert len(digests) == 51


def test_names_and_shapes_count_but_order_and_layout_do_not():
    tensors = {"matrix": torch.arange(6.0).view(2, 3), "scalar": torch.tensor(1), "empty": torch.zeros(0)}
    expected = hash_tensors(tensors.items())
    assert hash_tensors(reversed((tensors | {"matrix": tensors["matrix"].T.contiguous().T}).items())) == expected
    assert hash_tensors((tensors | {"matrix": tensors["matrix"].view(3, 2)}).items()) != expected
    assert hash_tensors(zip("abc", tensors.values(), strict=True)) != expected


def test_float_dtype_makes_precisions_equal():
    wide = torch.rand(9)
    assert hash_tensors([("w", wide)]) != hash_tensors([("w", wide.bfloat16())])
    assert hash_tensors([("w", wide)], torch.bfloat16) == hash_tensors([("w", wide.bfloat16())])


def test_offloaded_weights_are_hashed_by_value():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3))
    expected = hash_tensors(model.state_dict().items())
    cpu_offload(model, torch.device("cpu"))
    assert hash_tensors(load_offloaded_tensors(model, model.state_dict().items())) == expected
    with pytest.raises(ValueError, match="meta device"):
        hash_tensors(model.state_dict().items())


def test_images_are_hashed_by_content(tmp_path):
    for seed in (0, 1):
        picture(seed).save(tmp_path / f"{seed}.png")
    content = (tmp_path / "0.png").read_bytes()
    table = datasets.Dataset.from_dict({"image": [{"bytes": content, "path": None}], "question": ["what"]})
    embedded = load_examples(table.cast_column("image", datasets.Image()))[0].image
    assert len(set(hash_images([tmp_path / "0.png", content, embedded]))) == 1
    first, copy, *others = hash_images([picture(0), picture(0), picture(1), tmp_path / "1.png", content])
    assert first == copy
    assert len({first, *others}) == 4


@pytest.mark.parametrize("host", ["idefics3", "vit_t5"])
def test_using_a_processor_keeps_its_fingerprint(host):
    _, processor = tiny_model(host)
    expected = fingerprint_processor(processor)
    processor([picture()], ["what"])
    processor.tokenizer(["a", "the sign"], padding=True, truncation=True, max_length=4)
    assert fingerprint_processor(processor) == expected


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight[700, 9].add_(1e-6),
        lambda weight: weight.neg_(),
        lambda weight: weight[512:].mul_(2),
        lambda weight: weight.copy_(weight.flip(0)),
        lambda weight: weight.copy_(weight.flip(1)),
    ],
)
def test_checksum_detects_an_edit_and_ignores_an_upcast(edit):
    weight = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = checksum_weights([("weight", weight)])
    assert checksum_weights([("weight", weight.float())]) == expected
    edit(edited := weight.float())
    assert checksum_weights([("weight", edited)]) != expected
