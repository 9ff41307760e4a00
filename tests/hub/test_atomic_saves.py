"""A save leaves the previous contents, the new ones, or a directory that fails to load."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from qavit_hf import QAViTVisionModel
from qavit_hf.cues import CueExtractor, ReferenceIndex
from tests import tiny
from tests.hub.checks import assert_loads_as
from tests.tiny_cue_models import examples, tiny_cue_model
from tests.tiny_cues import cue_cache, tiny_settings  # noqa: F401
from tests.training.runs import make_trainer

KINDS = ["full", "sharded", "small", "processor", "vision", "cue_model", "pipeline", "extractor", "index", "adapter"]


def read_files(directory):
    """The contents of every file but those of an unfinished save."""
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    markers = ("qavit/new/", "qavit/old/", ".lock")
    return {name: path.read_bytes() for name, path in paths.items() if not any(mark in name for mark in markers)}


def build_save_function(kind, version, directory):
    """Return a function that saves an object of this kind, whose weights and settings depend on `version`."""
    cue_settings = tiny_settings(directory)
    cue_settings["reference"]["threshold"] = -1.0 / version
    if kind == "cue_model":
        model, processor = tiny_cue_model(directory, ["none"], cue_settings=cue_settings)
    else:
        options = {"prompt": f"{{question}} {version}", "cues": "reference", "cue_settings": cue_settings}
        model, processor = tiny.from_saved_host(directory / "host", **options)
        processor.cue_extractor.build_index(examples()[:version])
    if kind == "adapter":
        model.save_pretrained(directory / f"base-{version}")
        model = hf.AutoModel.from_pretrained(directory / f"base-{version}")
        model = get_peft_model(model, model.lora_config(rank=version))
    with torch.no_grad():
        next(weight for weight in model.parameters() if weight.requires_grad).add_(version)
    return {
        "sharded": lambda path: model.save_pretrained(path, max_shard_size=f"{60 * version}KB"),
        "small": lambda path: model.save_pretrained(path, trained_only=True),
        "processor": processor.save_pretrained,
        "vision": lambda path: QAViTVisionModel.from_model(model).save_pretrained(path),
        "pipeline": lambda path: hf.pipeline("vqa", model=model, processor=processor).save_pretrained(path),
        "extractor": processor.cue_extractor.save_pretrained,
        "index": lambda path: processor.cue_extractor.index.save(path),
        "adapter": lambda path: make_trainer(path, data=examples()[:version], model=(model, processor)).save_model(),
    }.get(kind, model.save_pretrained)


@pytest.mark.filterwarnings("ignore:The model's own processor")
@pytest.mark.parametrize("kind", KINDS)
def test_a_save_that_stops_at_any_rename_leaves_no_mixture(kind, tmp_path, monkeypatch):
    tiny.save_host("llava", tmp_path / "host")
    save_old, save_new = (build_save_function(kind, version, tmp_path) for version in (1, 2))
    directory, snapshots, replace = tmp_path / "out", [], os.replace
    save_old(directory)
    shutil.copytree(directory, tmp_path / "old")
    old_files = read_files(directory)

    def copy_then_replace(source, target):
        """The copy is what SIGKILL at this point would leave."""
        snapshots.append(shutil.copytree(directory, tmp_path / f"killed-{len(snapshots)}"))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_replace)
        save_new(directory)
    new_files = read_files(directory)
    assert snapshots and new_files != old_files
    loaders = {"processor": hf.AutoProcessor, "extractor": CueExtractor}
    load = ReferenceIndex.load if kind == "index" else loaders.get(kind, hf.AutoModel).from_pretrained
    load(directory)
    for snapshot in snapshots:
        if read_files(snapshot) not in (old_files, new_files):
            with pytest.raises((OSError, ValueError)):
                load(snapshot)
    save_old(snapshots[-1])
    assert read_files(snapshots[-1]) == old_files
    assert {path.name for path in snapshots[-1].rglob("*")} == {path.name for path in (tmp_path / "old").rglob("*")}

    for failing_call in {0, len(snapshots) // 2, len(snapshots) - 1}:
        calls = iter(range(1000))

        def replace_or_fail(source, target, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise OSError("No space left on device")
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "replace", replace_or_fail)
            save_new(tmp_path / "old")
        assert read_files(tmp_path / "old") == old_files


def test_saving_into_the_source_directory_rewrites_no_mapped_file(tmp_path):
    tiny.save_host("llava", tmp_path / "host")
    build_save_function("full", 1, tmp_path)(directory := tmp_path / "out")
    model, processor = hf.AutoModel.from_pretrained(directory), hf.AutoProcessor.from_pretrained(directory)
    links = {}
    for path in directory.rglob("*.safetensors"):
        (tmp_path / path.name).hardlink_to(path)
        links[tmp_path / path.name] = path.read_bytes()
    processor.cue_extractor.build_index(examples())
    tiny.open_gates(model).save_pretrained(directory, processor=processor)
    assert len(links) == 2 and all(link.read_bytes() == content for link, content in links.items())
    assert_loads_as(directory, model, processor)


@pytest.mark.filterwarnings("ignore:The model's own processor")
def test_concurrent_saves_leave_one_model(tmp_path):
    models = [tiny.tiny_model(name)[0] for name in ("llava", "vit_t5")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model: [model.save_pretrained(tmp_path) for _ in range(4)], models))
    host_type = hf.AutoConfig.from_pretrained(tmp_path).host_config.model_type
    (model,) = [model for model in models if model.config.host_config.model_type == host_type]
    assert_loads_as(tmp_path, model, model.processor)


def test_a_processor_saved_just_before_the_model_is_kept_with_its_index(tmp_path):
    model, _ = tiny.tiny_model("llava")
    model.save_pretrained(directory := tmp_path / "out")
    processor = hf.AutoProcessor.from_pretrained(directory, cues="reference", cue_settings=tiny_settings(tmp_path))
    processor.cue_extractor.build_index(examples())
    processor.save_pretrained(directory)
    for _ in range(2):
        model.save_pretrained(directory)
        assert_loads_as(directory, model, processor)
    other_model, other_processor = tiny.tiny_model("llava", prompt="Q: {question}")
    with pytest.warns(UserWarning, match="replaced a different one"):
        other_model.save_pretrained(directory)
    assert_loads_as(directory, other_model, other_processor)
    other_processor.save_pretrained(directory)
    other_processor.update(prompt="{question}!")
    other_model.save_pretrained(directory)
    assert hf.AutoProcessor.from_pretrained(directory).prompt == "{question}!"


def test_a_model_is_never_saved_beside_another_models_processor(tmp_path):
    previous = tiny.tiny_model("llava", prompt="Q: {question}")
    previous[0].save_pretrained(tmp_path)
    model, _ = tiny.tiny_model("llava", fusion="paper")
    model.processor = None
    with pytest.raises(FileExistsError, match="processor=processor"):
        model.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, *previous)


def test_a_full_model_replaces_an_adapter_and_an_adapter_replaces_no_model(tmp_path):
    model, processor = tiny.tiny_model("llava")
    model.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "other")
    base = hf.AutoModel.from_pretrained(tmp_path / "base")
    tuned = get_peft_model(base, base.lora_config(rank=2))
    tiny.train_steps(tuned, tiny.tiny_batch(processor))
    vqa = hf.pipeline("vqa", model=tuned, processor=processor)
    with pytest.raises(FileExistsError, match="not this adapter's base"):
        vqa.save_pretrained(tmp_path / "other")
    vqa.save_pretrained(tmp_path / "adapter")
    model.save_pretrained(tmp_path / "adapter")
    assert_loads_as(tmp_path / "adapter", model, processor)
