import base64
import http.server
import io
import json
import random
import struct
import threading
import warnings
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from qavit_hf.images import MAX_DOWNLOAD_BYTES, PREFETCH_COUNT, ImageError, image_key, load_image, prefetch_images

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
PICTURE = Image.fromarray(PIXELS)


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def distance(image, expected):
    assert image.mode == "RGB" and image.size == expected.size
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"), float)).mean()


def png_header(width, height):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)) + chunk(b"IDAT")
    )


def test_every_kind_of_source_gives_the_same_picture(tmp_path):
    content = encode(PICTURE)
    path = tmp_path / "café 1.jpg"
    path.write_bytes(content)
    sources = [
        *(path, str(path), path.as_uri(), content, bytearray(content), io.BytesIO(content), PICTURE),
        *({"bytes": content, "path": "elsewhere.png"}, {"bytes": None, "path": str(path)}),
        *(PIXELS, PIXELS / 255, PIXELS.astype(float), PIXELS.astype(int), PIXELS.transpose(2, 0, 1), PIXELS[None]),
        "data:image/png;base64," + base64.b64encode(content).decode(),
    ]
    for source in sources * 2:
        assert distance(load_image(source), PICTURE) == 0


def test_tensors_have_their_channels_first():
    import torch

    tensor = torch.from_numpy(PIXELS[:, :3].transpose(2, 0, 1) / 255).to(torch.bfloat16).requires_grad_()
    assert distance(load_image(tensor), PICTURE.crop((0, 0, 3, 6))) < 1


@pytest.mark.parametrize("height", [1, 3])
def test_thin_arrays_have_their_channels_last(height):
    assert load_image(PIXELS[:height]).size == (8, height)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode(PICTURE, kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    for source in (content, Image.open(io.BytesIO(content))):
        image = load_image(source)
        assert distance(image, expected) == 0
        assert load_image(image) is image
        assert distance(load_image(source), expected) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB", "L"])
def test_transparency_goes_onto_white(mode):
    values = np.array([[0, 100]], np.uint8)
    image = Image.fromarray(values).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(values > 0))
    content = encode(image, **({} if mode.endswith("A") else {"transparency": (0, 0, 0) if mode == "RGB" else 0}))
    opened = Image.open(io.BytesIO(content))
    for source in (content, opened):
        result = load_image(source)
        assert np.asarray(result).tolist() == [[[255] * 3, [100] * 3]] and not result.has_transparency_data
    assert opened.mode == mode and opened.has_transparency_data


def test_deep_greys_are_scaled():
    grey = PICTURE.convert("L")
    values = np.asarray(grey)
    assert distance(load_image(encode(Image.fromarray(values.astype(np.uint16) * 257))), grey) == 0
    assert distance(load_image(encode(Image.fromarray(values.astype(np.float32) / 255), "TIFF")), grey) == 0


def test_a_colour_profile_is_applied_once():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = profile.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    swapped = renamed.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    image = load_image(encode(PICTURE, icc_profile=swapped))
    assert distance(load_image(image), Image.fromarray(PIXELS[..., ::-1])) < 1
    for harmless in (profile, profile[:200]):
        assert distance(load_image(encode(PICTURE, icc_profile=harmless)), PICTURE) == 0


def test_phone_photos():
    flat = Image.new("RGB", (64, 32), "teal")
    buffer = io.BytesIO()
    pillow_heif.from_pillow(flat).save(buffer)
    assert distance(load_image(buffer), flat) < 3
    with warnings.catch_warnings(action="error"):
        assert distance(load_image(encode(flat, "MPO", save_all=True, append_images=[PICTURE])), flat) < 3


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "PNG"])
def test_dropped_frames_are_noted_once(kind):
    frames = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    with pytest.warns(UserWarning, match="2 frames") as caught:
        image = load_image(load_image(encode(frames[0], kind, save_all=True, append_images=frames[1:])))
    assert len(caught) == 1 and distance(image, frames[0]) == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"%PDF-1.7", "PDF"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (encode(PICTURE, "JPEG")[:-30], "truncated"),
        (png_header(20_000, 20_000), "20000 x 20000 is over the limit of 250,000,000"),
        # A 200-megapixel image gets as far as its missing pixels.
        (png_header(16_320, 12_240), "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "photo.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=rf"photo\.jpg: .*{cause}"):
        load_image(tmp_path / "photo.jpg")


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.png: no such file"):
        load_image(tmp_path / "gone.png")


@pytest.mark.parametrize("source", [None, 3, {}, PIXELS - 128.0, PIXELS * np.nan, PIXELS[:0], np.zeros((5, 5, 5))])
def test_other_values_are_refused(source):
    with pytest.raises(ImageError):
        load_image(source)


@pytest.mark.parametrize("source", [encode(PICTURE, "BMP"), PICTURE, PIXELS], ids=["bytes", "PIL", "array"])
def test_the_pixel_limit_can_be_lowered(source):
    with pytest.raises(ImageError, match="limit of 47 pixels"):
        load_image(source, max_pixels=47)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP", "AVIF"])
def test_damaged_files_load_or_are_refused(kind):
    rng, content = random.Random(kind), encode(PICTURE, kind)
    for _ in range(60):
        damaged = bytearray(content[: rng.choice([len(content), rng.randrange(1, len(content))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            assert load_image(damaged, max_pixels=10_000).mode == "RGB"
        except ImageError as error:
            assert "bytes>" in str(error)


@pytest.fixture
def server(monkeypatch):
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/gone" else 200)
            if self.path == "/huge":
                self.send_header("Content-Length", str(MAX_DOWNLOAD_BYTES + 1))
            self.end_headers()
            if self.path == "/stalled":
                finished.wait()
            elif self.path == "/caf%C3%A9%201.png":
                self.wfile.write(encode(PICTURE))

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        finished.set()
        running.shutdown()


def test_downloads(server):
    assert distance(load_image(f"{server}/café 1.png"), PICTURE) == 0
    with pytest.raises(OSError, match=r"/gone: .*404"):
        load_image(f"{server}/gone")
    with pytest.raises(ImageError, match=r"/huge: .*100 MB"):
        load_image(f"{server}/huge")
    with pytest.raises(TimeoutError, match="/stalled"):
        load_image(f"{server}/stalled", timeout=0.05)


def test_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    groups = [
        ["a.png", "./a.png", tmp_path / "a.png", {"bytes": None, "path": "a.png"}],
        ["b.png"],
        [b"one", bytearray(b"one"), {"bytes": b"one", "path": "a.png"}],
        [b"two"],
        [PICTURE, PICTURE],
        [PICTURE.rotate(180)],
        [PIXELS],
    ]
    keys = [{image_key(source) for source in group} for group in groups]
    assert [len(group) for group in keys] == [1] * len(groups) and len(set.union(*keys)) == len(groups)


@pytest.mark.filterwarnings("ignore:.*frames")
def test_images_as_people_save_them(test_data):
    folder = test_data / "images"
    for name, entry in json.loads((folder / "manifest.json").read_text("utf-8"))["files"].items():
        if entry["expect"] == "error":
            with pytest.raises(ImageError, match=f"{name}: .*{entry['cause']}"):
                load_image(folder / name)
        elif entry["expect"] == "accept":
            assert list(load_image(folder / name).size) == entry["size"], name
        else:
            with Image.open(folder / entry["expect"]) as expected:
                assert distance(load_image(folder / name), expected) <= entry["tolerance"], name


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-2.1, 2.6), (0.3, 2.6), (-1, -0.5), (-0.5, 9), (-50, 60)])
def test_normalised_floats_are_refused(low, high):
    with pytest.raises(ImageError, match="not normalised"):
        load_image(np.linspace(low, high, 48).reshape(4, 4, 3))


@pytest.mark.parametrize(("low", "high", "brightest"), [(-0.1, 1.1, 255), (-20, 270, 255), (0, 3, 3), (-1, 40.2, 40)])
def test_dark_or_overshooting_floats_are_read(low, high, brightest):
    assert np.asarray(load_image(np.array([[low, high]], dtype=float))).max() == brightest


def test_prefetched_images_keep_their_order_and_errors(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(30)]
    for index, path in enumerate(paths):
        Image.new("RGB", (4, 4), (index, 0, 0)).save(path)
    paths[20].write_bytes(b"not an image")
    sources = [source for path in paths for source in (path, path, path.read_bytes())]
    *images, last = prefetch_images([*sources, in_memory := Image.new("RGB", (4, 4))])
    assert last is in_memory and len(images) == len(sources)
    for index, image in enumerate(images):
        if index // 3 == 20:
            with pytest.raises(ValueError, match=r"20\.png|12 bytes"):
                load_image(image)
        else:
            assert image.getpixel((0, 0)) == (index // 3, 0, 0)


def test_prefetching_reads_a_bounded_number_of_sources():
    sources = iter([b""] * 30)
    next(prefetch_images(sources))
    assert len(list(sources)) == 30 - 1 - PREFETCH_COUNT
