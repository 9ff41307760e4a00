"""A planted target shows where it was planted, whatever the host does to the picture."""

import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import VipLlavaConfig, VipLlavaForConditionalGeneration

import qavit_hf
from qavit_hf.explain import explain_answers
from qavit_hf.fusion.towers import find_module, get_tower_spec
from qavit_hf.hosts import HOSTS
from tests import tiny


def local_model(name, **options):
    return made_local(*tiny.tiny_model(name, **options))


def made_local(model, processor):
    """Make a patch's state depend on its own pixels alone, so that all of a plain ground is alike."""
    tower = model.get_tower()
    spec = get_tower_spec(tower.config)
    with torch.no_grad():
        for name, weight in tower.named_parameters():
            if "position_embedding" in name:
                weight.zero_()
        for layer in find_module(tower, spec.layers):
            find_module(layer, spec.output).weight.zero_()
    return model, processor


def planted(size, box):
    picture = Image.new("RGB", size, "#404040")
    ImageDraw.Draw(picture).rectangle((box[0], box[1], box[2] - 1, box[3] - 1), fill="#ff2000")
    return picture


def explain(model, processor, picture):
    return explain_answers(model, processor, picture, "what colour?", answers="red", question_off=False)


def assert_marks(explanation, box, size):
    """The patches that differ from the ground are centred on the box, to within an eighth of its side."""
    values = explanation.answers[0].attention["before"].values
    odd = np.abs(values - np.median(values[explanation.seen])) * explanation.seen
    rows, columns = np.nonzero(odd > 0.6 * odd.max())
    centre = (np.array([columns.mean(), rows.mean()]) + 0.5) * size[0] / explanation.image.width
    assert np.abs(centre - np.reshape(box, (2, 2)).mean(0)).max() < 0.125 * min(box[2] - box[0], box[3] - box[1])


def nearest(processor):
    """Smooth resampling would bleed the target into the patches around it."""
    processor.image_processor.resample = Image.Resampling.NEAREST
    return processor


# For each way of preprocessing: a picture's size, and a box that is one patch of it.
STRETCHED = ((96, 64), (48, 16, 72, 32))
CASES = dict.fromkeys(tiny.BUILDERS, STRETCHED) | {
    "llava": ((96, 64), (48, 16, 64, 32)),
    "qwen2_5_vl": ((48, 32), (20, 24, 24, 28)),
}


@pytest.mark.parametrize("name", sorted(CASES))
def test_a_target_shows_in_place_for_every_host(name):
    size, box = CASES[name]
    tiling = {"max_tiles": 1} if name in ("idefics3", "smolvlm") else {}
    model, processor = local_model(name, **tiling)
    assert_marks(explain(model, nearest(processor), planted(size, box)), box, size)


def test_a_host_registered_from_outside_needs_no_geometry(monkeypatch):
    monkeypatch.setitem(HOSTS, "vipllava", None)  # so that the example's registration is undone
    runpy.run_path(str(Path(__file__).parents[2] / "examples/add_a_host.py"))
    llava, processor = tiny.tiny_host("llava")
    parts = {name: getattr(llava.config, name) for name in ("vision_config", "text_config", "image_token_index")}
    layers = "vision_feature_layer" + ("" if hasattr(VipLlavaConfig(), "vision_feature_layer") else "s")
    host = VipLlavaForConditionalGeneration(VipLlavaConfig(**parts, **{layers: [-2, 1]})).eval()
    model, processor = made_local(*qavit_hf.retrofit(host, processor))
    size, box = CASES["llava"]
    assert_marks(explain(model, nearest(processor), planted(size, box)), box, size)


@pytest.mark.parametrize("box", [(4, 4, 8, 8), (36, 4, 40, 8), (8, 20, 12, 24), (40, 24, 44, 28)])
def test_qwen_windows_are_put_back_in_order(box):
    model, processor = local_model("qwen2_5_vl")
    assert_marks(explain(model, processor, planted((48, 32), box)), box, (48, 32))


@pytest.mark.parametrize("box", [(16, 0, 32, 16), (32, 16, 48, 32), (16, 48, 32, 64)])
def test_tiles_and_the_view_of_the_whole_are_joined(box):
    model, processor = local_model("idefics3", max_tiles=17)
    explanation = explain(model, nearest(processor), planted((64, 64), box))
    assert_marks(explanation, box, (64, 64))
    quarters = [np.array([column, row, column + 1, row + 1]) / 4 for row in range(4) for column in range(4)]
    np.testing.assert_allclose(explanation.boxes, [*quarters, (0, 0, 1, 1)], atol=0.01)
    assert explanation.seen.all()


def test_tiles_of_a_picture_that_is_stretched_to_fit_them():
    explanation = explain(*local_model("smolvlm", max_tiles=7), tiny.picture(size=(90, 170)))
    sixths = [(column / 2, row / 3, (column + 1) / 2, (row + 1) / 3) for row in range(3) for column in range(2)]
    np.testing.assert_allclose(explanation.boxes, [*sixths, (0, 0, 1, 1)], atol=0.005)


@pytest.mark.parametrize("size", [(96, 64), (64, 96), (6400, 64)])
def test_what_a_crop_removes_is_marked_unseen(size):
    left, top = (size[0] - 64) // 2, (size[1] - 64) // 2
    model, processor = local_model("llava")
    explanation = explain(model, processor, tiny.picture(size=size))
    np.testing.assert_allclose(np.array(explanation.boxes[0]) * (size * 2), (left, top, left + 64, top + 64), atol=1)
    assert explanation.seen.mean() == pytest.approx(64 * 64 / (size[0] * size[1]), rel=0.1)
    assert not explanation.answers[0].grad_cam["last"].values[~explanation.seen].any()


def test_padding_lies_outside_the_picture():
    from transformers.models.llava.image_processing_pil_llava import LlavaImageProcessorPil

    model, processor = local_model("llava")
    padding = LlavaImageProcessorPil(do_pad=True, size={"shortest_edge": 16}, crop_size=tiny.SIZE)
    processor.image_processor = processor.host_processor.image_processor = padding
    smooth = explain(model, processor, tiny.picture(size=(128, 64)))
    np.testing.assert_allclose(smooth.boxes[0], (0, -0.5, 1, 1.5), atol=0.03)
    box = (64, 0, 96, 32)
    explanation = explain(model, nearest(processor), planted((128, 64), box))
    assert_marks(explanation, box, (128, 64))
    assert explanation.seen.all()


def test_a_phone_photo_is_mapped_upright_and_reduced():
    size, box = (1536, 1024), (768, 256, 1152, 512)
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = 6
    planted(size, box).transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    model, processor = local_model("vit_t5")
    explanation = explain(model, nearest(processor), file.getvalue())
    assert explanation.image.size == (1024, 683)
    assert_marks(explanation, box, size)


def test_grad_cam_finds_the_one_patch_that_the_answer_depends_on():
    model, processor = local_model("llava")
    # Only the patch in row 2 and column 1 passes a gradient back.
    reads = (torch.arange(16) == 9)[:, None]
    model.host.model.multi_modal_projector.register_forward_pre_hook(
        lambda _, args: torch.where(reads, args[0], args[0].detach())
    )
    values = explain(model, processor, tiny.picture(size=(96, 64))).answers[0].grad_cam["last"].values
    rows, columns = np.nonzero(values > 0.5 * values.max())
    assert (columns.mean() + 0.5, rows.mean() + 0.5) == pytest.approx((40, 40), abs=0.5)


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl"])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (900, 2)])
def test_odd_shapes_can_be_drawn(name, size):
    explanation = explain(*tiny.tiny_model(name), tiny.picture(size=size))
    assert explanation.seen.any()
    assert np.isfinite(explanation.answers[0].grad_cam["last"].values).all()
    assert explanation.figure(64).width > 64
