import json
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch

import repyolo
from repyolo import Detections, Predictor, UserError
from repyolo.utils.image_files import read_image
from tests.helpers import ROOT, rows

FOUND = rows((10, 20, 50, 40, 0.9, 1), (60, 10, 90, 70, 0.4, 0))


@pytest.fixture
def found():
    image = np.random.default_rng(0).integers(256, size=(80, 100, 3), dtype=np.uint8)
    return Detections.of(FOUND, ["bolt", "nut"], size=(100, 80), image=image)


@pytest.fixture
def photo(shapes):
    return shapes.parent / "images" / "val" / "val0001.jpg"


def test_filtering_and_iterating(found):
    assert [(one.class_name, one.xyxy) for one in found] == [("nut", (10, 20, 50, 40)), ("bolt", (60, 10, 90, 70))]
    assert found.filter("bolt").class_name == found.filter([0]).class_name == found[1:].class_name == ["bolt"]
    assert found.filter(conf_thres=0.5).class_name == found[found.confidence > 0.5].class_name == [found[0].class_name]
    with pytest.raises(UserError, match="bolt"):
        found.filter("blot")


def test_drawing_and_cropping_leave_the_image_alone(found):
    before = found.image.copy()
    assert (found.draw() != before).any()
    np.testing.assert_array_equal(found.crop()[0], before[20:40, 10:50])
    np.testing.assert_array_equal(found.image, before)


def test_json_and_pandas(found):
    first = {"xyxy": [10, 20, 50, 40], "confidence": 0.9, "class_id": 1, "class_name": "nut"}
    assert json.loads(found.to_json())[0] == first
    assert list(found.to_pandas()) == ["xmin", "ymin", "xmax", "ymax", "confidence", "class", "name"]
    assert found.pandas().xywhn[0].iloc[0, :4].tolist() == pytest.approx([0.3, 0.375, 0.4, 0.25])
    assert found[:0].to_pandas().shape == (0, 7)


def test_bytes_and_settings_for_one_call(best, photo):
    predictor = Predictor(best)
    usual = predictor(photo)
    np.testing.assert_array_equal(predictor(photo.read_bytes()).rows, usual.rows)
    assert len(predictor(photo, conf_thres=0.001)) > len(usual) == len(predictor(photo)) > 0
    with pytest.raises(UserError, match="conf"):
        predictor(photo, conf=25)
    with pytest.raises(UserError):
        predictor(b"not a picture")


def test_a_video_gives_each_frame(best, photo):
    pixels = cv2.resize(read_image(photo), (320, 240))
    with av.open("clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 10, width=320, height=240, bit_rate=4_000_000)
        for frame in [av.VideoFrame.from_ndarray(pixels)] * 5 + [None]:
            video.mux(stream.encode(frame))
    predictor = Predictor(best, bgr=True)
    expected = sorted(predictor(pixels[..., ::-1], conf=0.5).class_id)
    assert [sorted(one.class_id) for one in predictor("clip.mp4", conf=0.5)] == [expected] * 5
    assert [one.frame for one in predictor.stream("clip.mp4", vid_stride=2)] == [0, 2, 4]


def test_the_hub_model_as_yolov7s_users_call_it(best, photo, capsys):
    model = torch.hub.load(str(ROOT), "custom", str(best), source="local").eval()
    model.conf, model.iou = 0.3, 0.5
    results = model([photo, read_image(photo)], size=192)
    table = results.pandas().xyxy[0]
    np.testing.assert_array_equal(table.iloc[:, :6].to_numpy(np.float32), results.xyxy[0])
    assert table.confidence.min() >= 0.3
    assert not np.array_equal(model(photo).xyxy, results[0].xyxy)
    results.print()
    assert f" {table['name'][0]}" in capsys.readouterr().out
    assert sorted(path.name for path in results.save().glob("*.jpg")) == ["image1.jpg", photo.name]
    with pytest.raises(UserError, match="would replace it"):
        results.save(photo.parent)
    model.classes = [int(table["class"][0])]
    assert set(model(str(photo)).pandas().xyxy[0]["name"]) == {table["name"][0]}


def test_save_crop(best, photo):
    folder = repyolo.detect(weights=best, source=photo, save_crop=True, nosave=True)
    for number, one in enumerate(Predictor(best)(photo), 1):
        height, width, _ = read_image(Path(folder, "crops", one.class_name, f"{photo.stem}_{number}.jpg")).shape
        assert (width, height) == pytest.approx((one.xyxy[2] - one.xyxy[0], one.xyxy[3] - one.xyxy[1]), abs=2)
    assert len(list(folder.glob("crops/*/*"))) > 0
