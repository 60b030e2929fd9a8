import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from repyolo.utils.image_files import BadImage, probe, read_image, read_image_and_size
from repyolo.utils.images import Letterbox
from tests.helpers import SHARED, needs_shared

UPRIGHT = np.kron(
    np.array([[[250, 0, 0], [0, 250, 0], [0, 0, 250]], [[0, 0, 0], [120] * 3, [250] * 3]]), np.ones((32, 32, 1))
)
UPRIGHT = UPRIGHT.astype(np.uint8)
T = Image.Transpose
STORED_AS = [
    None,
    T.FLIP_LEFT_RIGHT,
    T.ROTATE_180,
    T.FLIP_TOP_BOTTOM,
    T.TRANSPOSE,
    T.ROTATE_90,
    T.TRANSVERSE,
    T.ROTATE_270,
]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, suffix):
    image, exif = Image.fromarray(UPRIGHT), Image.Exif()
    exif[0x0112] = orientation
    (image if orientation == 1 else image.transpose(STORED_AS[orientation - 1])).save(
        f"x.{suffix}", exif=exif, quality=95
    )
    assert probe(f"x.{suffix}")[:2] == read_image_and_size(f"x.{suffix}", 8)[1] == (96, 64)
    assert np.abs(read_image(f"x.{suffix}").astype(int) - UPRIGHT).mean() < 4


@needs_shared
def test_real_photograph_in_all_orientations():
    first, *others = (
        read_image(path, 100).astype(int) for path in sorted((SHARED / "datasets" / "exif").glob("*.jpg"))
    )
    assert len(others) == 7
    assert all(np.abs(other - first).mean() < 8 for other in others)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("P", "png"),
        ("RGBA", "png"),
        ("CMYK", "jpg"),
        ("L", "jpg"),
        ("LA", "png"),
        ("I;16", "png"),
        ("I;16", "tif"),
        ("RGB", "bmp"),
    ],
)
def test_every_mode_becomes_rgb(mode, suffix):
    image = Image.fromarray(UPRIGHT)
    grey = np.asarray(image.convert("L"))
    stored = (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if mode == "I;16"
        else image.quantize()
        if mode == "P"
        else image.convert(mode)
    )
    stored.save(f"x.{suffix}", quality=95)
    pixels = read_image(f"x.{suffix}")
    assert (pixels.shape, pixels.dtype) == (UPRIGHT.shape, np.uint8)
    assert np.abs(pixels.astype(int) - (grey[..., None] if mode[0] in "LI" else UPRIGHT)).mean() < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_cut_file_is_noticed_but_a_trailer_is_not(tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)).save(path)
    content = path.read_bytes()
    path.write_bytes(content + b"camera data")
    assert probe(str(path))[:2] == (96, 64)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(BadImage, match=f"x.{suffix}"):
        probe(str(path))


def test_pixel_limit_is_refused_from_the_header(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 20_000, 13_000, 8, 2, 0, 0, 0))
    (tmp_path / "x.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b""))
    with pytest.raises(BadImage, match="limit of 250,000,000 pixels"):
        read_image(tmp_path / "x.png")


@given(st.integers(1, 700), st.integers(1, 700), st.sampled_from([None, 32]))
def test_letterbox_maps_the_image_back_onto_itself(width, height, stride):
    letterbox = Letterbox.plan((width, height), (160, 96), stride)
    canvas = letterbox.apply(np.zeros((height, width, 3), np.uint8))
    rows, columns = np.nonzero(canvas[..., 0] == 0)
    found = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], np.float32)
    assert canvas.shape[0] % 32 == canvas.shape[1] % 32 == 0
    np.testing.assert_allclose(letterbox.to_source(found), [[0, 0, width, height]], atol=1e-3)


SCENE = np.add.outer(np.arange(64), 2 * np.arange(96)).astype(np.uint8)  # from 0 to 253


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("colour", [False, True])
def test_any_depth_in_a_16_bit_file_is_the_same_picture(bits, suffix, colour):
    picture = np.dstack([SCENE, SCENE[::-1], SCENE // 2] if colour else [SCENE] * 3)
    cv2.imwrite(f"x.{suffix}", (picture[..., ::-1] if colour else SCENE).astype(np.uint16) << bits - 8)
    np.testing.assert_array_equal(read_image(f"x.{suffix}"), picture)


@pytest.mark.parametrize(
    "values",
    [
        SCENE / np.float32(256),
        SCENE.astype(np.float32),
        SCENE / np.float32(2**20),
        np.dstack([SCENE / np.float32(256)] * 3),
        SCENE - np.float32(40),
        SCENE.astype(np.int16) * 4 - 500,
        SCENE.astype(np.uint16) * 4 + 29_000,
        np.where(SCENE == 100, np.nan, SCENE / 256),
        np.where(SCENE == 100, -9999, SCENE / np.float32(256)),
        np.where(SCENE == 100, 65535, SCENE.astype(np.uint16) * 16),
    ],
    ids=["unit", "bytes", "faint", "colour", "negative", "signed", "thermal", "nan", "no data", "hot pixels"],
)
def test_floats_and_measurements_keep_their_contrast(values):
    tifffile.imwrite("x.tif", values, photometric="rgb" if values.ndim == 3 else None)
    assert probe("x.tif")[:2] == (96, 64)
    np.testing.assert_array_equal(read_image("x.tif")[SCENE != 100, 0], SCENE[SCENE != 100])


def test_a_jpeg_that_has_lost_its_middle_is_noticed_but_stray_bytes_are_not(tmp_path):
    path = tmp_path / "x.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)).save(path)
    content, whole = path.read_bytes(), read_image(path)
    path.write_bytes(content.replace(b"\xff\xda", b"stray\xff\xda", 1))
    np.testing.assert_array_equal(read_image(path), whole)
    path.write_bytes(content[: len(content) // 2] + b"\xff\xd9")
    with pytest.raises(BadImage, match="corrupt"):
        read_image(path)


def test_the_hosts_pixel_limit_is_neither_changed_nor_applied(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for suffix in ("jpg", "png", "tif", "bmp"):
        Image.fromarray(UPRIGHT).save(f"x.{suffix}")
        assert read_image(f"x.{suffix}").shape == UPRIGHT.shape


def test_a_large_jpeg_is_decoded_small(tmp_path):
    Image.fromarray(np.kron(UPRIGHT, np.ones((8, 8, 1), np.uint8))).save("x.jpg")
    assert [read_image("x.jpg", side).shape[1] for side in (96, 97, 384, 385)] == [96, 192, 384, 768]
