import io
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from safetensors.numpy import save_file

from qavit_hf import Example
from qavit_hf.cues import CueExtractor, ReferenceIndex
from qavit_hf.cues.copies import THUMBNAIL_BYTES
from qavit_hf.hub.files import REFERENCE_INDEX


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned_by_exif(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(image.rotate(90, expand=True), exif=exif)


COPIES = {
    "bitmap": lambda image: saved(image, "BMP"),
    "poor JPEG": lambda image: saved(image, quality=25),
    "WebP": lambda image: saved(image, "WEBP"),
    "smaller": lambda image: saved(image.reduce(2)),
    "square": lambda image: image.resize((224, 224)),
    "EXIF": turned_by_exif,
    "EXIF lost": lambda image: image.rotate(90, expand=True),
}


@pytest.fixture
def extractor(settings):
    return CueExtractor(["reference"], settings)


def references(extractor, *images):
    return [cues["reference"] for cues in extractor.extract(images)]


def thumbnails(count):
    return np.random.default_rng(1).integers(0, 256, (count, THUMBNAIL_BYTES), np.uint8)


@pytest.mark.parametrize("copy", COPIES)
def test_an_image_never_retrieves_itself_or_a_copy(extractor, photo, copy):
    own, other = photo(0, (200, 150)), photo(1)
    again = COPIES[copy](Image.open(own))
    extractor.build_index([Example(0, own, "what", ("secret",))])
    assert references(extractor, own, again) == [(), ()]
    extractor.build_index([Example(1, again, "why", ("hidden",)), Example(2, other, "who", ("me",))])
    assert references(extractor, own, again) == [("who me",)] * 2
    assert references(extractor, other)[0] in [("what secret",), ("why hidden",), ("what secret", "why hidden")]


def test_a_copy_does_not_find_its_answers_under_a_look_alike():
    index, features = ReferenceIndex("model", 20), np.ones(2)
    alike, own, copy = (np.full(THUMBNAIL_BYTES, level, np.uint8) for level in (100, 119, 122))
    index.add(features, alike, {"total?": "1"})
    for _ in range(2):
        index.add(features, own, {"total?": "secret"})
    assert len(index) == 2
    assert index.nearest(features, copy, 0).texts == ("total? 1",)


def test_a_corrected_answer_replaces_the_old_one(extractor, photo):
    for answer in ("blue", "green"):
        extractor.build_index([Example(0, photo(0), "colour?", (answer,))])
    assert references(extractor, photo(1)) == [("colour? green",)]


def test_charts_that_differ_in_one_bar_are_two_images(extractor):
    charts = [Image.new("RGB", (800, 560), "white") for _ in range(2)]
    for chart, last in zip(charts, (200, 215), strict=True):
        for column, top in enumerate((300, 120, 260, last)):
            ImageDraw.Draw(chart).rectangle((100 + 170 * column, top, 200 + 170 * column, 500), "royalblue")
    extractor.build_index([Example(n, chart, "which", (str(n),)) for n, chart in enumerate(charts)])
    assert references(extractor, *charts) == [("which 1",), ("which 0",)]


def test_building_again_changes_nothing_and_growing_shows(extractor, photo):
    examples = [Example(0, photo(0), "colour", ("red", "blue", "blue")), Example(1, photo(0), None, ("A wall.", "Hm"))]
    for _ in range(2):
        assert len(extractor.build_index(iter(examples))) == 1
        assert references(extractor, photo(1), photo(0)) == [("colour blue", "A wall."), ()]
    extractor.build_index([Example(2, photo(1), "size", ("big",))])
    assert references(extractor, photo(0)) == [("size big",)]
    with pytest.raises(ValueError, match="example 'x' has no answer"):
        extractor.build_index([Example("x", photo(2), "size")])


def test_similarity_must_exceed_the_threshold():
    index, (own, other) = ReferenceIndex("model", 0), thumbnails(2)
    index.add(np.array([2.0, 0]), other, {"": "found"})
    threshold = CueExtractor([]).settings["reference"]["threshold"]
    assert index.nearest(np.array([0.66, 0.7513]), own, threshold).texts == ("found",)
    assert index.nearest(np.array([0.64, 0.7684]), own, threshold) is None
    assert index.nearest(np.array([1.0, 0]), own, 1) is None
    with pytest.raises(ValueError, match="2 finite numbers"):
        index.add(np.ones(3), own, {"": "wrong"})


def test_a_large_index_finds_what_brute_force_does_after_saving_and_growing(tmp_path):
    features, pictures = np.random.default_rng(0).normal(size=(3000, 32)), thumbnails(3000)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    index = ReferenceIndex("model", 0)
    for position in range(3000):
        if position in (0, 700, 2999):
            index.save(tmp_path)
            index = ReferenceIndex.load(tmp_path)
        index.add(features[position], pictures[position], {"text": f"{position} \ud83d"})
    for position in range(0, 3000, 30):
        similarities = features @ features[position]
        similarities[position] = -1
        found = index.nearest(features[position], pictures[position], -1)
        assert similarities[found.position] == pytest.approx(similarities.max(), abs=1e-3)
        assert found.texts == (f"text {found.position} \ud83d",)


def test_an_index_follows_its_weights_and_holds_no_path(extractor, settings, photo, tmp_path):
    extractor.build_index([Example(0, photo(0), "what", ("that",))]).save(tmp_path)
    assert str(tmp_path.parent).encode() not in (tmp_path / REFERENCE_INDEX).read_bytes()
    index, moved = ReferenceIndex.load(tmp_path), shutil.copytree(settings["reference"]["model"], tmp_path / "moved")

    def using(**changes):
        return CueExtractor(["reference"], {"reference": settings["reference"] | changes}, index=index)

    assert references(using(model=moved), photo(1)) == [("what that",)]
    for change in ({"model": settings["objects"]["model"]}, {"size": 64}, {"copy_tolerance": 1}):
        with pytest.raises(ValueError, match="was made with"):
            references(using(**change), photo(1))
        with pytest.raises(ValueError, match="was made with"):
            using(**change).build_index([Example(1, photo(1), "what", ("this",))])


def test_a_damaged_or_newer_index_is_refused(tmp_path):
    path = tmp_path / REFERENCE_INDEX
    ReferenceIndex("model", 0).save(tmp_path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="Cannot read the reference index"):
        ReferenceIndex.load(tmp_path)
    save_file({}, path, {"format_version": "2"})
    with pytest.raises(ValueError, match="format is 2"):
        ReferenceIndex.load(tmp_path)
