import csv
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import repyolo
from repyolo import Predictor, UserError, load_model
from repyolo.inference import job as detection
from repyolo.inference.sources import Source, Video
from repyolo.models.checkpoints.native import save_checkpoint
from repyolo.utils.drawing import Painter
from repyolo.utils.images import read_image
from tests.helpers import ROOT, assert_same_boxes, read_json


@pytest.fixture
def images(shapes):
    return sorted((shapes.parent / "images" / "val").iterdir())


def write_video(path, images, codec="mp4v"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 12, (320, 240))
    for image in images:
        writer.write(cv2.imread(str(image)))
    writer.release()
    return path


def test_every_kind_of_input_gives_the_same_boxes(best, images):
    predictor, path = Predictor(best, precision="float32"), images[0]
    expected = predictor(path)
    inputs = [str(path), Image.open(path), read_image(path), np.asarray(Image.open(path).convert("RGBA"))]
    for found in (*predictor(inputs), Predictor(best, bgr=True, precision="float32")(cv2.imread(str(path)))):
        assert_same_boxes(found.xyxy, expected.xyxy)
    labels = np.loadtxt(str(path).replace("images", "labels").replace(".jpg", ".txt"))
    centres = (expected.xyxy[:, :2] + expected.xyxy[:, 2:]) / 2
    assert np.median(np.abs(labels[:, None, 1:3] * (320, 240) - centres).max(2).min(1)) < 4
    assert predictor([]) == []
    with pytest.raises(UserError, match="uint8"):
        predictor(read_image(path) / 255)


def test_mixed_sizes_keep_their_order(best, images):
    predictor = Predictor(best, batch_size=3, precision="float32")
    arrays = [read_image(path).transpose(1, 0, 2) if n % 2 else read_image(path) for n, path in enumerate(images[:7])]
    for found, array in zip(predictor(arrays), arrays, strict=True):
        np.testing.assert_allclose(found.xyxy, predictor(array).xyxy, atol=0.01)


def test_classes_by_name_or_number(best, images):
    assert {name for found in Predictor(best, classes=["square", 0])(images) for name in found.class_name} == {
        "square",
        "circle",
    }
    with pytest.raises(UserError, match="Did you mean 'square'"):
        Predictor(best, classes=["sqare"])


def test_tiles_find_small_objects_once(best, images, shapes):
    large = np.vstack([np.hstack([read_image(path)[::2, ::2] for path in images[row::4]]) for row in range(4)])
    objects = sum(len(path.read_text().splitlines()) for path in (shapes.parent / "labels" / "val").iterdir())
    whole, tiled = (len(Predictor(best, tile=tile, agnostic_nms=True)(large)) for tile in (False, True))
    assert whole < 0.5 * objects
    assert 0.8 * objects < tiled < 1.2 * objects


def test_torch_hub(best, images):
    assert len(torch.hub.load(str(ROOT), "custom", str(best), source="local")(images[0])) > 0
    assert isinstance(torch.hub.load(str(ROOT), "custom", str(best), autoshape=False, source="local"), torch.nn.Module)


def test_outputs_agree_and_names_stay_text(best, images):
    model = load_model(best)
    model.names = ["=1+1", "квадрат", "007"]
    save_checkpoint(model, "named.pt")
    Path("in [1]").mkdir()
    shutil.copy(images[1], "@a.JPG")
    shutil.copy(images[2], "in [1]/@a.jpg")
    saving = {"save_json": True, "save_csv": True, "save_txt": True, "save_conf": True}
    folder = repyolo.detect(weights="named.pt", source=["*.JPG", "in [1]"], **saving)

    records = read_json(folder / "detections.json")
    first = [one for one in records if one["source"] == "@a.JPG"]
    assert list(first[0]) == ["source", "frame", "xyxy", "confidence", "class_id", "class_name"]
    assert_same_boxes([one["xyxy"] for one in first], Predictor(best)(images[1]).xyxy)
    text = np.loadtxt(folder / "labels" / "@a.txt")
    centres, sizes = text[:, 1:3] * (320, 240), text[:, 3:5] * (320, 240)
    assert_same_boxes(np.hstack([centres - sizes / 2, centres + sizes / 2]), [one["xyxy"] for one in first])
    with (folder / "detections.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[0]["source"]) == (len(records), "'@a.JPG")
    assert {row["class_name"] for row in rows} == {"'=1+1", "квадрат", "'007"}
    assert sorted(path.name for path in folder.glob("@*")) == ["@a-2.jpg", "@a.JPG"]
    assert np.abs(read_image(folder / "@a.JPG").astype(int) - read_image(images[1])).max() > 100


def test_non_latin_names_are_drawn_with_their_own_letters(said):
    def drawn(name):
        return Painter([name]).with_objects(np.zeros((60, 90, 3), np.uint8), np.array([[0, 5, 30, 80, 55]]))

    assert not np.array_equal(drawn("жук"), drawn("кот"))
    assert np.array_equal(drawn("\U0010fffd"), drawn("0"))
    assert "no installed font" in said()


def test_video(best, images):
    folder = repyolo.detect(weights=best, source=write_video("clip.mp4", images), save_json=True, save_txt=True)
    assert {one["frame"] for one in read_json(folder / "detections.json")} == set(range(16))
    written = Video(Source(str(folder / "clip.mp4"), "video"))
    assert (written.rate, len(list(written.frames()))) == (12, 16)
    assert (folder / "labels" / "clip_16.txt").exists()


def test_unreadable_files_are_named_and_skipped(best, images, refusal):
    Path("in").mkdir()
    shutil.copy(images[0], "in/good.jpg")
    Path("in/bad.jpg").write_bytes(images[0].read_bytes()[:1500])
    Path("in/bad.mp4").write_text("not a video")
    message = refusal("detect", "--weights", best, "--source", "in", "--save-json", status=1)
    assert "bad.jpg: corrupt" in message
    assert "2 of 3 sources could not be read" in message
    assert {Path(one["source"]).name for one in read_json("runs/detect/exp/detections.json")} == {"good.jpg"}
    assert "would replace their sources" in refusal(
        "detect", "--weights", best, "--source", "in", "--project", ".", "--name", "in", "--exist-ok"
    )
    assert "nowhere.jpg: no such file" in refusal("detect", "--weights", best, "--source", "nowhere.jpg")


def test_a_stream_is_read_and_its_password_is_kept_out(best, images, server, said):
    server.files["/cam.mjpeg?token=hush"] = b"".join(path.read_bytes() for path in images)
    folder = repyolo.detect(
        weights=best, source=server.url.replace("//", "//admin:hush@") + "/cam.mjpeg?token=hush", save_json=True
    )
    assert {one["source"] for one in read_json(folder / "detections.json")} == {server.url + "/cam.mjpeg"}
    assert len(list(folder.glob("*.mp4"))) == 1
    assert "hush" not in said() + str(list(folder.iterdir()))


def test_webcam_in_a_window_until_q(best, images, monkeypatch):
    class Camera:
        def __init__(self, number):
            assert number == 0

        isOpened = release = lambda _: True
        get = lambda *_: 0  # noqa: E731
        read = lambda _: (True, cv2.imread(str(images[0])))  # noqa: E731

    shown = []
    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    monkeypatch.setattr(detection, "_check_window", lambda: None)
    monkeypatch.setattr(cv2, "namedWindow", lambda *_: None)
    monkeypatch.setattr(cv2, "imshow", lambda _, pixels: shown.append(pixels))
    monkeypatch.setattr(cv2, "waitKey", lambda _: ord("q") if len(shown) == 3 else -1)
    folder = repyolo.detect(weights=best, source=0, view_img=True)
    assert len(shown) == 3
    assert (folder / "webcam0.mp4").stat().st_size > 1000


def test_reading_stays_only_a_little_ahead(best, images, monkeypatch):
    """This is what keeps memory flat over a long video."""
    read, leads, real_frames, real_add = [], [], Video.frames, detection.Outputs.add
    monkeypatch.setattr(Video, "frames", lambda self: (read.append(1) or frame for frame in real_frames(self)))
    monkeypatch.setattr(
        detection.Outputs, "add", lambda self, result: leads.append(len(read) - len(leads)) or real_add(self, result)
    )
    repyolo.detect(weights=best, source=write_video("long.mp4", images * 10), batch_size=4, nosave=True)
    assert len(leads) == 160
    assert max(leads) < 20
