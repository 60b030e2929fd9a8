import csv
import sys
import tracemalloc

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

import repyolo
from repyolo import Predictor
from repyolo.inference.tracking import UNCONFIRMED, Tracker
from tests.helpers import read_json, rows

FRAMES = 40


@pytest.fixture
def crossing():
    """A circle and a square pass each other, overlapping as they do, and a second circle keeps to itself."""
    with av.open("crossing.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 25, width=320, height=240, bit_rate=4_000_000)
        for step in range(0, 6 * FRAMES, 6):
            image = Image.new("RGB", (320, 240), (50, 60, 55))
            pen = ImageDraw.Draw(image)
            pen.rectangle((250 - step, 55, 305 - step, 110), (140, 170, 250))
            pen.ellipse((15 + step, 25, 70 + step, 80), (250, 170, 140))
            pen.ellipse((100 + step // 3, 160, 155 + step // 3, 215), (240, 240, 150))
            video.mux(stream.encode(av.VideoFrame.from_image(image)))
        video.mux(stream.encode(None))
    return "crossing.mp4"


def test_ids_hold_through_a_crossing_and_objects_are_counted_once(best, crossing, said):
    folder = repyolo.detect(weights=best, source=crossing, track=True, save_json=True, save_csv=True, conf_thres=0.4)
    assert read_json(folder / "counts.json") == {crossing: {"circle": 2, "square": 1}}
    assert "2 circle, 1 square" in said()
    records = read_json(folder / "detections.json")

    def ids_from_the_top(frame):
        return [one["track_id"] for one in sorted(records, key=lambda one: one["xyxy"][1]) if one["frame"] == frame]

    assert sorted(ids_from_the_top(5)) == [1, 2, 3]
    assert ids_from_the_top(FRAMES - 1) == ids_from_the_top(5)
    ids = [one["track_id"] for one in records]
    with (folder / "detections.csv").open(encoding="utf-8-sig") as file:
        assert [int(row["track_id"]) for row in csv.DictReader(file)] == ids
    stream = Predictor(best, conf_thres=0.4).stream(crossing, track=True)
    assert [one.track_id for found in stream for one in found] == ids


def test_a_stride_keeps_frame_numbers_and_the_videos_length(best, crossing):
    folder = repyolo.detect(weights=best, source=crossing, vid_stride=4, save_json=True)
    assert {one["frame"] for one in read_json(folder / "detections.json")} == set(range(0, FRAMES, 4))
    with av.open(folder / crossing) as drawn:
        assert (drawn.streams.video[0].frames, drawn.duration / 1e6) == pytest.approx((FRAMES / 4, FRAMES / 25))


def test_memory_does_not_grow_with_frames():
    tracker, sizes = Tracker(25, 0.25), []
    tracemalloc.start()
    for _ in range(3):
        for step in np.linspace(0, 2 * np.pi, 300):
            x = 100 + 50 * np.sin(step)
            ids = tracker(rows((x, 0, x + 40, 40, 0.9, 0), (x, 99, x + 40, 140, 0.3, 1)))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert UNCONFIRMED not in ids
    assert tracker.counts() == {0: 1, 1: 1}
    assert sizes[2] - sizes[1] < 5000


def test_tracking_says_what_it_needs(best, crossing, shapes, refusal, monkeypatch):
    assert "only images" in refusal("detect", "--weights", best, "--track", "--source", shapes.parent / "images/val")
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert "--no-deps" in refusal("detect", "--weights", best, "--track", "--source", crossing)
