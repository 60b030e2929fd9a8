import json
import re

import numpy as np
import pytest

import repyolo
from repyolo import UserError
from repyolo.evaluation import speed
from repyolo.shapes import NAMES
from repyolo.utils.datasets import load_dataset, read_dataset
from repyolo.utils.datasets.records import CROWD, DIFFICULT
from tests.datasets import forms
from tests.datasets.forms import boxes_by_image, expected_boxes, put
from tests.helpers import SHARED, needs_shared, read_json


@pytest.fixture
def score(trained_run, monkeypatch):
    monkeypatch.setattr(speed, "SECONDS_ALONE", 0)
    (weights,) = repyolo.export(weights=trained_run / "weights" / "best.pt", format="pt")
    return lambda data, **options: repyolo.validate(weights=weights, data=data, **options)["models"][0]


def snapshot(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_every_form_gives_the_same_boxes_and_ap(truth, tmp_path, score):
    aps = {}
    for form in forms.SPLIT_FORMS:
        root = tmp_path / form.__name__
        data = form(truth, root)
        before, dataset = snapshot(root), load_dataset(data)
        assert (dataset.names, dataset.problems) == (list(NAMES), []), form
        for split, images in truth.items():
            assert boxes_by_image(dataset.splits[split]) == expected_boxes(images), form
        aps[form.__name__] = score(data)["ap"]
        assert snapshot(root) == before
    assert aps["yolo"] > 0.3
    assert aps == pytest.approx(dict.fromkeys(aps, aps["yolo"]), abs=1e-6)


def test_unsplit_exports_hold_out_the_same_images(truth, tmp_path, said, score):
    images, results = truth["train"] | truth["val"], []
    for form in forms.UNSPLIT_FORMS:
        data = form(images, tmp_path / form.__name__)
        train, val = map(boxes_by_image, load_dataset(data).splits.values())
        assert (len(train), len(val), train | val) == (10, 2, expected_boxes(images))
        results.append((sorted(val), round(score(data)["ap"], 6)))
    assert results[0] == results[1] == results[2]
    assert "no validation split: 2 of its 12 images" in said()


def as_polygon(row):
    cls, x, y, w, h = map(float, row.split())
    return " ".join(map(str, [int(cls), x - w / 2, y, x, y - h / 2, x + w / 2, y, x, y + h / 2]))


SPELLINGS = {
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "tabs, blank lines, trailing spaces": lambda text: "\n" + text.replace(" ", "\t").replace("\n", "  \n\n"),
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "decimal commas": lambda text: text.replace(".", ","),
    "semicolons and decimal commas": lambda text: text.replace(".", ",").replace(" ", ";"),
    "exponents": lambda text: re.sub(r"\S+", lambda number: f"{float(number[0]):.12e}", text),
    "class 0.0": lambda text: re.sub(r"(?m)^(\d) ", r"\1.0 ", text),
    "duplicates": lambda text: text + text,
    "comments": lambda text: "# class x y w h\n" + text.strip(),
    "polygons": lambda text: "\n".join(as_polygon(row) if n % 2 else row for n, row in enumerate(text.splitlines())),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_label_spellings(truth, root, spelling):
    data = forms.yolo(truth, root)
    for path in root.glob("labels/*/*.txt"):
        put(path, SPELLINGS[spelling](path.read_text()))
    assert boxes_by_image(load_dataset(data).splits["val"]) == expected_boxes(truth["val"])


def test_file_names_backgrounds_and_overhanging_boxes(truth, root):
    data, image = forms.yolo(truth, root), next(iter(truth["val"]))
    labels = {
        "a.b [1].JPG": "0 0.95 0.5 0.2 0.5",
        "细胞 图.jpeg": "1 0.5 0.5 0.5 0.5",
        "empty.jpg": "",
        "none.jpg": None,
    }
    for name, text in labels.items():
        put(root / "images" / "val" / name, image)
        put(root / "images" / "val" / f"._{name}", b"\0\5\x16\7")
        if text is not None:
            put(root / "labels" / "val" / f"{name.rpartition('.')[0]}.TXT", text)
    dataset = load_dataset(data)
    extra = {
        "a.b [1].JPG": [[0, 272, 60, 48, 120]],
        "细胞 图.jpeg": [[1, 80, 60, 160, 120]],
        "empty.jpg": [],
        "none.jpg": [],
    }
    assert boxes_by_image(dataset.splits["val"]) == expected_boxes(truth["val"]) | extra
    assert dataset.problems == []


def test_names_that_yaml_would_convert_stay_as_typed(truth, root):
    forms.yolo(truth, root)
    assert load_dataset(forms.description(root, "images/train", "images/val", "[no, 007, 1.10]")).names == [
        "no",
        "007",
        "1.10",
    ]


def test_classes_are_matched_to_the_models_by_name(truth, root, tmp_path, score):
    reordered = {s: {image: [[2 - c, *box] for c, *box in boxes] for image, boxes in truth[s].items()} for s in truth}
    forms.yolo(reordered, root)
    data = forms.description(root, "images/train", "images/val", "[Triangle, square, circle]")
    assert score(data)["ap"] == pytest.approx(score(forms.yolo(truth, tmp_path / "plain"))["ap"], abs=1e-12)
    with pytest.raises(UserError, match=r"has 4 classes and .* has 3 .* does not know star"):
        score(forms.description(root, "images/train", "images/val", "[star, square, circle, moon]"))


def test_a_dataset_without_names_must_have_the_models_class_count(truth, root, score):
    forms.yolo(truth, root)
    assert score(forms.description(root, "images/train", "images/val", ""))["ap"] > 0.3
    with pytest.raises(UserError, match=r"has 4 classes and .* has 3"):
        score(forms.description(root, "images/train", "images/val", "", "nc: 4"))


def test_prepared_tree_is_scored_against_the_json_and_voc_keeps_difficult(truth, root, tmp_path):
    data, path = forms.coco_prepared_for_yolov7(truth, root), root / "coco" / "annotations" / "instances_val2017.json"
    content = read_json(path)
    content["annotations"][0] |= {"iscrowd": 1, "area": 17.5}
    put(path, json.dumps(content))
    dataset = load_dataset(data)
    assert (dataset.splits["val"].boxes[0]["kind"], dataset.splits["val"].boxes[0]["area"]) == (CROWD, 17.5)
    assert dataset.category_ids == [1, 7, 90]

    data = forms.voc_beside_images(truth, tmp_path / "voc")
    put(data / "val" / "val0000.xml", forms.voc_xml([(0, 5, 5, 9, 9)], "<difficult>1</difficult>"))
    assert load_dataset(data).splits["val"].boxes_of(0)["kind"].tolist() == [DIFFICULT]


def test_unlabelled_test_split_gives_the_servers_json(truth, root, score):
    data = forms.coco_prepared_for_yolov7(truth, root)
    put(root / "coco" / "images" / "test2017" / "000000000139.jpg", next(iter(truth["val"])))
    put(root / "coco" / "test-dev2017.txt", "./images/test2017/000000000139.jpg")
    put(data, data.read_text() + "\ntest: ./coco/test-dev2017.txt")
    row = score(data, task="test")
    results = read_json(row["predictions"])
    assert row["ap"] is None
    assert ({one["image_id"] for one in results}, {one["category_id"] for one in results}) == ({139}, {1, 7, 90})


COUNTS = {
    "coco-mini": [(128, 939), (206, 1786)],
    "bccd": [(205, 2804), (87, 1137)],
    "bccd-voc": [(23, 427), (12, 236)],  # one more has no size
    "aquarium": [(448, 3324), (127, 909)],
    "roboflow-coco": [(7, 44), (2, 10), (1, 6)],
    "roboflow-polygons": [(7, 44), (2, 10), (1, 6)],
}


@needs_shared
@pytest.mark.parametrize("name", COUNTS)
def test_real_datasets(name):
    for data in (SHARED / "datasets" / name, *(SHARED / "datasets" / name).glob("*.yaml")):
        dataset = read_dataset(data)
        assert [(len(split), len(split.boxes)) for split in dataset.splits.values()] == COUNTS[name]
        # BCCD has one photograph twice, as 00037 in val and 00038 in train.
        assert len(dataset.problems) == {"bccd": 1, "bccd-voc": 2}.get(name, 0)


@needs_shared
def test_roboflows_two_exports_agree():
    first, second = (read_dataset(SHARED / "datasets" / f"roboflow-{form}") for form in ("coco", "polygons"))
    scale = [1, *[640 / 256] * 4]  # the exports differ in resolution
    assert first.names == second.names
    for split in first.splits:
        ours, theirs = (
            {name.split(".rf.")[0]: b for name, b in boxes_by_image(d.splits[split]).items()} for d in (first, second)
        )
        for name, boxes in ours.items():
            assert sorted(box[0] for box in boxes) == sorted(box[0] for box in theirs[name])
            assert np.abs(np.array(boxes)[:, None] * scale - theirs[name]).max(2).min(1).max() < 1.5
