import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from qavit_hf import Example
from qavit_hf.cues import CUES, CueExtractor, ReferenceIndex
from qavit_hf.hub.files import REFERENCE_INDEX
from qavit_hf.images import ImageError
from tests.tiny_cues import REGION_WIDTH, REGIONS, TAGS

with_and_without_ocr = pytest.mark.parametrize(
    "names",
    [pytest.param(list(CUES), marks=pytest.mark.ocr, id="all"), pytest.param(["objects", "reference"], id="no ocr")],
)


def test_equal_images_are_analysed_once_in_any_form(size_cue, photo, tmp_path):
    path = photo(0)
    Image.open(path).save(tmp_path / "other.bmp")
    forms = [path, Path(path).read_bytes(), Image.open(path), np.asarray(Image.open(path)), tmp_path / "other.bmp"]
    for _ in range(2):
        assert CueExtractor(["size"]).extract(forms) == [{"size": ("96 px", "72 px")}] * 5
    assert size_cue.batches == [1]


def test_a_changed_file_or_setting_is_a_miss(size_cue, photo):
    extractor = CueExtractor(["size"])
    assert extractor.extract([photo(0)]) != extractor.extract([photo(0, (8, 9))])
    assert CueExtractor(["size"], {"size": {"unit": "dots"}}).extract([photo(0)]) == [{"size": ("96 dots", "72 dots")}]


def test_a_long_list_goes_in_batches_and_keeps_its_order(size_cue):
    found = CueExtractor(["size"]).extract([Image.new("RGB", (width, 1)) for width in range(1, 51)])
    assert [cues["size"][0] for cues in found] == [f"{width} px" for width in range(1, 51)]
    assert max(size_cue.batches) == 16


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-3] + b"7" + b[-2:], lambda b: b * 2])
def test_a_damaged_entry_is_made_again(size_cue, photo, cue_cache, damage):
    extractor = CueExtractor(["size"])
    expected = extractor.extract([photo(0)])
    for path in filter(Path.is_file, cue_cache.rglob("*")):
        path.write_bytes(damage(path.read_bytes()))
    assert extractor.extract([photo(0)]) == extractor.extract([photo(0)]) == expected
    assert size_cue.batches == [1, 1]


def test_a_cache_that_cannot_be_written_still_gives_cues(size_cue, photo):
    with pytest.warns(UserWarning, match="QAVIT_CUE_CACHE") as notes:
        found = CueExtractor(["size"], cache_dir=Path(photo(0), "cache")).extract([photo(0), photo(1)])
    assert found == [{"size": ("96 px", "72 px")}] * 2
    assert len(notes) == 1


def test_given_cues_need_no_image_and_no_index(size_cue, photo):
    given = [{"size": [], "reference": ["why so"], "ocr": ["x"]}, {"reference": ()}]
    assert CueExtractor(["reference", "size"]).extract(["missing.png", photo(0)], given) == [
        {"reference": ("why so",), "size": ()},
        {"reference": (), "size": ("96 px", "72 px")},
    ]
    with pytest.raises(ValueError, match="list of strings, not 'STOP'"):
        CueExtractor(["ocr"]).extract([photo(0)], [{"ocr": "STOP"}])
    with pytest.raises(ValueError, match="2 items for 1 images"):
        CueExtractor(["ocr"]).extract([photo(0)], given)


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["tags"], None, "no cue 'tags'.*'objects'"),
        (["ocr"], {"ocr": {"treshold": 1}}, "no setting 'treshold'.*'threshold'"),
        (["ocr"], {"objects": {"threshold": 70}}, "from 0 to 1, not 70"),
        (["ocr"], {"objects": {"size": 480.5}}, "whole number"),
        (["ocr"], {"objects": 0.5}, "objects cue"),
        (["ocr"], {"reference": {"dtype": "half"}}, "bfloat16.*not 'half'"),
    ],
)
def test_bad_settings_are_named(names, settings, message):
    with pytest.raises(ValueError, match=message):
        CueExtractor(names, settings)


def test_another_model_does_not_inherit_the_default_revision():
    assert len(CueExtractor([]).settings["objects"]["revision"]) == 40
    assert CueExtractor([], {"objects": {"model": "someone/detr"}}).settings["objects"]["revision"] is None


def test_tags_and_regions_ignore_batch_neighbours(settings, photo, tmp_path):
    images = [photo(0, (40, 90)), photo(1, (200, 30)), photo(2, (40, 90))]
    together, alone = (CueExtractor(["objects"], settings, cache_dir=tmp_path / name) for name in "ab")
    for image, cues, regions in zip(images, together.extract(images), together.regions(images), strict=True):
        assert alone.extract([image]) == [cues]
        assert cues["objects"] and set(cues["objects"]) <= set(TAGS)
        assert torch.equal(alone.regions([image])[0].features, regions.features)
        assert regions.features.shape == (REGIONS, together.region_width) == (REGIONS, REGION_WIDTH)
        assert regions.boxes.shape == (REGIONS, 4)
        assert regions.boxes.min() >= 0 and regions.boxes.max() <= 1
        assert (regions.boxes[:, :2] <= regions.boxes[:, 2:]).all()


def test_regions_and_thresholds_share_one_pass(settings, photo, monkeypatch):
    tags = CueExtractor(["objects"], settings).extract([photo(0)])[0]["objects"]
    monkeypatch.delattr(CUES["objects"], "load")
    strict = CueExtractor(["objects"], {"objects": settings["objects"] | {"threshold": 1}})
    assert (len(tags), strict.extract([photo(0)])) == (6, [{"objects": ()}])
    assert len(CueExtractor([], settings).regions([photo(0)])[0].boxes) == REGIONS


def test_extraction_leaves_random_numbers_alone(settings, photo):
    state = torch.get_rng_state()
    CueExtractor(["objects"], settings).extract([photo(0)])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:.*fork")
@with_and_without_ocr
def test_workers_extract_after_their_parent_has(settings, photo, tmp_path, names):
    extractor, images = CueExtractor(names, settings), [photo(seed) for seed in range(3)]
    extractor.build_index([Example(0, photo(8), "what", ("that",))])
    extractor.extract([photo(9)])
    loader = torch.utils.data.DataLoader(
        images * 2, num_workers=2, collate_fn=extractor.extract, multiprocessing_context="fork", timeout=600
    )
    expected = CueExtractor(names, settings, index=extractor.index, cache_dir=tmp_path / "own").extract(images)
    assert [cues for (cues,) in loader] == expected * 2
    assert pickle.loads(pickle.dumps(extractor)).extract(images) == expected


def test_saves_and_loads_with_or_without_its_index(settings, photo, tmp_path):
    extractor, folder = CueExtractor(["reference", "objects"], settings), tmp_path / "saved"
    extractor.build_index([Example(0, photo(0), "what", ("that",))])
    extractor.save_pretrained(folder)
    assert {path.name for path in folder.iterdir()} == {"cues.json", REFERENCE_INDEX}
    loaded = CueExtractor.from_pretrained(tmp_path, subfolder="saved", revision="main")
    assert (loaded.names, loaded.settings) == (extractor.names, extractor.settings)
    assert loaded.extract([photo(1)]) == extractor.extract([photo(1)])

    shutil.move(folder / REFERENCE_INDEX, tmp_path)
    loaded = CueExtractor.from_pretrained(folder)
    with pytest.raises(ValueError, match=r"no index.*build_index"):
        loaded.extract([photo(1)])
    loaded.index = ReferenceIndex.load(tmp_path)
    assert loaded.extract([photo(1)])[0]["reference"] == ("what that",)


@pytest.mark.parametrize("change", [{"format_version": 2}, {"names": None}, {"settings": ["ocr"]}])
def test_an_unreadable_settings_file_is_refused(tmp_path, change):
    (tmp_path / "cues.json").write_text(json.dumps({"format_version": 1, "names": [], "settings": {}} | change))
    with pytest.raises(ValueError, match=r"cues\.json.*reads format 1"):
        CueExtractor.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "module"), [pytest.param("ocr", "rapidocr", marks=pytest.mark.ocr), ("objects", "timm")]
)
def test_a_missing_extra_gives_the_install_command(photo, tmp_path, monkeypatch, name, module):
    (tmp_path / "config.json").write_text('{"model_type": "detr", "backbone": "resnet50"}')
    monkeypatch.setitem(sys.modules, module, None)
    extractor = CueExtractor([name], {"objects": {"model": tmp_path}})
    with pytest.raises(ImportError, match=rf'{module}.*pip install "\.\[{name}\]"'):
        extractor.extract([photo(0)])


def test_the_reference_cue_needs_no_extra(settings, photo):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torchvision", "timm", "rapidocr", "onnxruntime", "cv2"]))
from qavit_hf import Example
from qavit_hf.cues import CueExtractor
extractor = CueExtractor(["reference"], {settings})
extractor.build_index([Example(0, {photo(0)!r}, "what", ("that",))])
print(extractor.extract([{photo(1)!r}]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "[{'reference': ('what that',)}]\n", done.stderr


@pytest.mark.filterwarnings("ignore:.*frames or pages")
@with_and_without_ocr
def test_awkward_images(settings, photo, test_data, names):
    extractor = CueExtractor(names, settings | {"ocr": {"min_side": 0}})
    extractor.build_index([Example(0, photo(0), "what", ("that",))])
    for path in sorted((test_data / "images").iterdir()):
        if path.name in ("empty.jpg", "truncated.jpg", "manifest.json"):
            with pytest.raises(ImageError, match=path.name):
                extractor.extract([path])
        else:
            assert extractor.extract([path])[0]["reference"] == ("what that",)


@pytest.mark.weights
def test_the_default_models(test_data):
    kitchen, office = (test_data / f"daquar/images/image{number}.jpg" for number in (2, 3))
    extractor = CueExtractor(["objects", "reference"], {"reference": {"threshold": 0}})
    extractor.build_index([Example(0, kitchen, "room", ("kitchen",)), Example(1, office, "room", ("office",))])
    cropped = Image.open(kitchen).crop((40, 30, 340, 260))
    assert "refrigerator" in (cues := extractor.extract([kitchen])[0])["objects"]
    assert cues["reference"] == ("room office",)
    assert extractor.extract([cropped], [{"objects": ()}])[0]["reference"] == ("room kitchen",)
    assert extractor.regions([kitchen])[0].features.shape == (36, extractor.region_width)


def test_a_changed_extractor_keeps_its_cache_and_finds_a_relative_model_from_elsewhere(settings, tmp_path, monkeypatch):
    folder = Path(settings["objects"]["model"])
    monkeypatch.chdir(folder.parent)
    first = CueExtractor([], {"objects": settings["objects"] | {"model": folder.name}}, cache_dir=tmp_path / "own")
    monkeypatch.chdir(folder)
    assert first.changed(["objects"]).extract([Image.new("RGB", (8, 8))])[0]["objects"]
    assert any((tmp_path / "own").iterdir())
