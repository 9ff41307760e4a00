import json
import pathlib
import re
import sys
import types
from collections import OrderedDict

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from qavit_hf import QAViTVisionModel, assemble
from qavit_hf.cli import main
from qavit_hf.model.conversion import convert_checkpoint
from tests.tiny import open_gates, picture, tiny_host

TOWER = "vision.vision_tower.vision_model."
RANK, ALPHA = 2, 6


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones")
    host, processor = tiny_host("clip_t5")
    host.tower.save_pretrained(folder / "clip")
    processor.image_processor.save_pretrained(folder / "clip")
    host.language_model.save_pretrained(folder / "t5")
    processor.tokenizer.save_pretrained(folder / "t5")
    return {"vision": str(folder / "clip"), "language": str(folder / "t5")}


def trained(backbones, layers=(2, 3), **settings):
    """A model with live peft adapters, and its checkpoint as the authors' code would name and save it."""
    options = {"fusion": "paper", "fusion_layers": layers} if layers else {"fusion": "none"}
    update = {"embedding_update_rank": RANK, "embedding_update_alpha": ALPHA}
    model, processor = assemble(**backbones, feature_layer=-1, dtype=torch.float32, seed=3, **options, **update)
    open_gates(model).add_lora(RANK, ALPHA)
    state = {"translation_mlp.dummy": torch.zeros(1)}
    for name, weight in model.state_dict().items():
        if "lora_B" in name:
            weight.normal_(std=0.3)
        for ours, theirs in [
            (r"host\.language_model\.|base_layer\.", ""),
            (r"host\.tower\.", TOWER),
            (r"host\.projector\.0", "translation_mlp.layers.0"),
            (r"host\.projector\.2", "translation_mlp.layers.1"),
            (r"fusion\.layers\.(\d)\.gate", TOWER + r"encoder.layers.\1.self_attn.instruction_proj_gate"),
            (r"fusion\.layers\.(\d)\.projection", TOWER + r"encoder.layers.\1.self_attn.instruction_out_proj"),
            (r"fusion\.layers\.(\d)\.question_mlp", TOWER + r"encoder.layers.\1.instruct_dim_reduce"),
            (r"fusion\.embedding_update\.down", "shared.lora_embedding_A.default"),
            (r"fusion\.embedding_update\.up", "shared.lora_embedding_B.default"),
        ]:
            name = re.sub(ours, theirs, name)
        state[name] = weight.T if "lora_embedding" in name else weight
    state |= {key.replace("shared", "instruction_embedder"): state[key] for key in state if key.startswith("shared")}
    state |= {f"{TOWER}encoder.layers.{layer}.self_attn.instruction_gate": torch.zeros(1) for layer in layers}
    config = {"vit_model": backbones["vision"], "llm": backbones["language"], "integration_point": "late"}
    config |= {"use_lora": True, "lora_r": RANK, "lora_alpha": ALPHA, "lora_target_modules": ["q", "v", "shared"]}
    weights = OrderedDict((f"base_model.model.{key}", weight) for key, weight in state.items())
    return model, processor, {"model": weights, "config": config | settings, "epoch": 1}


@pytest.fixture(scope="module")
def late(backbones):
    return trained(backbones)


@pytest.fixture
def content(late):
    return late[2] | {"model": OrderedDict(late[2]["model"]), "config": dict(late[2]["config"])}


def saved(content, folder):
    torch.save(content, folder / "checkpoint.pth")
    return folder / "checkpoint.pth"


@torch.no_grad()
def logits(model, processor, *_):
    return model(**processor(picture(), "what is the sign?", "red")).logits


def assert_same(converted, original):
    torch.testing.assert_close(logits(*converted), logits(*original), atol=1e-4, rtol=0)


def test_matches_the_authors_code(test_data, tmp_path, record_property):
    folder = test_data / "official_checkpoint"
    assert main(["convert", str(folder / "checkpoint.pth"), "--out", str(tmp_path)]) == 0
    model, processor = hf.AutoModel.from_pretrained(tmp_path), hf.AutoProcessor.from_pretrained(tmp_path)
    tower, expected = QAViTVisionModel.from_model(model), load_file(folder / "expected.safetensors")
    cases = json.loads((folder / "expected.json").read_text())
    for index, case in enumerate(cases):
        inputs = processor(folder / "image.png", case["question"].upper() + ".")
        assert inputs["input_ids"][0].tolist() == case["input_ids"]
        with torch.no_grad():
            outputs = model(**inputs, labels=torch.tensor([case["labels"]]))
            found = {"vision_features": tower(**inputs).last_hidden_state, "logits": outputs.logits[..., :512]}
        for name, tensor in found.items():
            record_property(name, error := (tensor - expected[f"{name}.{index}"]).abs().max().item())
            assert error < 1e-4
    batch = processor(folder / "image.png", [case["question"] for case in cases])
    assert model.generate(**batch, max_new_tokens=6).tolist() == [case["greedy_ids"] for case in cases]


def test_the_command_writes_an_ordinary_checkpoint(late, backbones, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["convert", str(saved(late[2], tmp_path)), "--out", str(out)]) == 0
    assert capsys.readouterr().out == f"{out}\n"
    vqa = hf.pipeline("vqa", model=str(out))
    assert_same((vqa.model, vqa.processor), late)
    assert vqa(picture(), 'What is (the) "SIGN"?') == vqa(picture(), "what is the sign?")
    assert not any(backbones["vision"] in file.read_text() for file in out.glob("*.json"))


@pytest.mark.parametrize(
    ("point", "layers"),
    [("all", [0, 1, 2, 3]), ("early", [0, 1]), ("late2", [3]), ("late3", [1, 2, 3]), ("sparse", [0, 2])],
)
def test_integration_points(backbones, tmp_path, point, layers):
    original = trained(backbones, layers, integration_point=point)
    converted = convert_checkpoint(saved(original[2], tmp_path))
    assert converted[0].config.fusion_layers == layers
    assert_same(converted, original)


def test_the_question_blind_baseline(backbones, tmp_path):
    original = trained(backbones, (), vit_type="clip")
    assert_same(convert_checkpoint(saved(original[2], tmp_path)), original)


def test_fusion_above_the_layer_that_is_read_is_left_out(content, tmp_path):
    content["config"]["vit_layer"] = -2
    model, _ = convert_checkpoint(saved(content, tmp_path))
    assert (model.config.fusion_layers, model.config.host_config.feature_layer) == ([2], 2)


def test_a_bare_state_dict_from_distributed_training(backbones, late, tmp_path):
    # Without a config, alpha is taken to be 32; scale the updates to suit.
    scaled = {k: w * ALPHA / 32 if re.search("lora_(embedding_)?B", k) else w for k, w in late[2]["model"].items()}
    file = saved({f"module.{key}": weight for key, weight in scaled.items()}, tmp_path)
    with pytest.raises(ValueError, match="--vision"):
        convert_checkpoint(file)
    with pytest.warns(UserWarning, match="alpha"):
        assert_same(convert_checkpoint(file, **backbones), late)


def test_a_file_of_trained_weights_only(late, content, tmp_path):
    content["model"] = {k: w for k, w in content["model"].items() if re.search("lora|instruct.*_[dopg]|transl", k)}
    assert_same(convert_checkpoint(saved(content, tmp_path)), late)


def test_the_files_own_backbone_weights_win(content, tmp_path):
    content["model"]["base_model.model.lm_head.weight"] = head = content["model"]["base_model.model.lm_head.weight"] + 1
    with pytest.warns(UserWarning, match="language weights"):
        model, _ = convert_checkpoint(saved(content, tmp_path))
    assert torch.equal(model.get_output_embeddings().weight, head)


@pytest.mark.parametrize("lost", ["3.self_attn.instruction_proj_gate", r"layers\.3.*instruct", r"\.v\.lora", "lm_head"])
def test_a_missing_weight_is_an_error(content, tmp_path, lost):
    content["model"] = {key: weight for key, weight in content["model"].items() if not re.search(lost, key)}
    with pytest.raises(ValueError, match="lacks"):
        convert_checkpoint(saved(content, tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("surprise", "unexpected weights: .*surprise"),
        (TOWER + "encoder.layers.0.self_attn.instruction_proj_gate", "unexpected weights"),
        ("translation_mlp.layers.0.bias", "has shape"),
        ("instruction_embedder.weight", "tied"),
    ],
)
def test_a_weight_that_does_not_fit_is_an_error(content, tmp_path, key, message):
    content["model"][f"base_model.model.{key}"] = torch.ones(1)
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(saved(content, tmp_path))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"integration_point": "middle"}, "middle"),
        ({"hidden_translation_layers": 3}, "projector"),
        ({"vit_layer": 0}, "hidden state"),
        ({"llm": "/no/such/folder"}, "--language"),
    ],
)
def test_a_config_that_cannot_be_followed(content, tmp_path, setting, message):
    content["config"] |= setting
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        convert_checkpoint(saved(content, tmp_path))


def test_a_config_of_ruamel_objects_needs_no_ruamel(late, content, tmp_path, monkeypatch):
    name = "ruamel.yaml.comments"
    bases = {"CommentedMap": OrderedDict, "CommentedSeq": list, "ScalarFloat": float, "LineCol": object}
    classes = {key: type(key, (base,), {"__module__": name}) for key, base in bases.items()}
    yaml = types.SimpleNamespace(**classes)
    config = content["config"] = yaml.CommentedMap(content["config"], lora_alpha=yaml.ScalarFloat(ALPHA))
    config["lora_target_modules"], config.place = yaml.CommentedSeq(["q", "v", "shared"]), yaml.LineCol()
    with monkeypatch.context() as patch:
        for module in ("ruamel", "ruamel.yaml", name):
            patch.setitem(sys.modules, module, types.ModuleType(module))
        vars(sys.modules[name]).update(classes)
        file = saved(content, tmp_path)
    assert_same(convert_checkpoint(file), late)


def test_code_in_the_pickle_is_not_run(late, content, tmp_path):
    marker = tmp_path / "marker"

    class Payload:
        def __reduce__(self):
            return pathlib.Path.touch, (marker,)

    file = saved(content | {"optimizer": Payload()}, tmp_path)
    with pytest.warns(UserWarning, match="was not run"):
        assert_same(convert_checkpoint(file), late)
    torch.save(Payload(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="not a checkpoint"):
        convert_checkpoint(tmp_path / "old.pth")
    assert not marker.exists()
    torch.load(file, weights_only=False)
    assert marker.exists(), "the payload must work for the test to prove anything"


def test_other_files_get_a_clear_error(content, tmp_path, capsys):
    whole = saved(content, tmp_path).read_bytes()
    (tmp_path / "cut.pth").write_bytes(whole[: len(whole) // 2])
    torch.save({"weight": torch.ones(2)}, tmp_path / "other.pth")
    for name, message in [("cut.pth", "incomplete"), ("other.pth", "not a ViT+T5"), ("absent.pth", "absent.pth")]:
        assert main(["convert", str(tmp_path / name), "--out", str(tmp_path / "out")]) == 1
        assert message in capsys.readouterr().err


def test_a_folder_in_use_is_refused(content, tmp_path):
    with pytest.raises(FileExistsError, match="not an empty folder"):
        convert_checkpoint(saved(content, tmp_path), tmp_path)


def test_the_card_credits_the_checkpoint_in_every_later_save(content, tmp_path):
    torch.save(content, tmp_path / "checkpoint.pth")
    convert_checkpoint(tmp_path / "checkpoint.pth", tmp_path / "out")
    hf.AutoModel.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "copy")
    for name in ("out", "copy"):
        assert "checkpoint of [the authors' code]" in (tmp_path / name / "README.md").read_text()
