"""The formats' details, as their own documentation gives them."""

import json
from pathlib import Path

import pytest
from PIL import Image

from repyolo import UserError
from repyolo.utils.datasets import load_dataset, read_dataset
from repyolo.utils.datasets.records import DIFFICULT
from tests.datasets.forms import put


def picture(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (200, 100), (len(str(path)), 0, 0)).save(path, "PNG")


def read(root):
    """Every image as one split: its boxes by name, and the dataset."""
    dataset = read_dataset(root, ["val"], held_out=[])
    split = dataset.splits["val"]
    assert not [problem for problem in dataset.problems if problem.is_error]
    boxes = {
        Path(file).name: [(dataset.names[box["cls"]], *box["xywh"].round(1).tolist()) for box in split.boxes_of(index)]
        for index, file in enumerate(split.files)
    }
    return boxes, dataset


def test_labelme_and_x_anylabeling(root):
    def shape(label, kind, points, **more):
        return {"label": label, "shape_type": kind, "points": points, **more}

    shapes = [
        shape("dragged", "rectangle", [[30, 40], [10, 20]]),
        shape("four", "rectangle", [[10, 20], [30, 20], [30, 50], [10, 50]], difficult=True),
        shape("round", "circle", [[50, 50], [53, 54]]),
        shape("parts", "polygon", [[0, 0], [9, 0], [9, 9]], group_id=1),
        shape("parts", "polygon", [[20, 0], [29, 0], [29, 9]], group_id=1),
        shape("turned", "rotation", [[110, 10], [120, 20], [110, 30], [100, 20]], direction=0.78),
        shape("dot", "point", [[5, 5]]),
        shape("__ignore__", "rectangle", [[150, 0], [200, 100]]),
    ]
    picture(root / "a.png")
    put(root / "a.json", "\ufeff" + json.dumps({"shapes": shapes, "imageWidth": 200, "imageHeight": 100}))
    boxes, dataset = read(root)
    assert boxes["a.png"] == [
        ("dragged", 10, 20, 20, 20),
        ("four", 10, 20, 20, 30),
        ("round", 45, 45, 10, 10),
        ("parts", 0, 0, 29, 9),
        ("turned", 100, 10, 20, 20),
    ]
    assert (dataset.splits["val"].boxes[1]["kind"], len(dataset.splits["val"].regions)) == (DIFFICULT, 1)
    assert [problem.message for problem in dataset.problems] == ["this point encloses nothing"]


def test_cvat_for_images(root):
    for name in ("a.png", "sub/b.png"):
        picture(root / "images" / name)
    put(
        root / "annotations.xml",
        """<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>
        <meta><job><labels><label><name>nut</name><type>any</type></label><label><name>bolt</name></label>
        <label><name>night</name><type>tag</type></label></labels></job></meta>
        <image id="0" name="a.png" width="200" height="100"><tag label="night"/>
        <box label="bolt" xtl="10" ytl="40" xbr="50" ybr="60" rotation="90"><attribute name="x">1</attribute></box>
        <polygon label="nut" points="1.5,2;30,2;30,22"/><ellipse label="nut" cx="100" cy="50" rx="20" ry="10"/>
        <mask label="nut" rle="1, 2" left="5" top="6" width="7" height="8"/><points label="nut" points="3,3"/>
        </image><image id="1" name="sub/b.png" width="200" height="100"/></annotations>""",
    )
    boxes, dataset = read(root)
    assert dataset.names == ["nut", "bolt"]
    expected = [("bolt", 20, 30, 20, 40), ("nut", 1.5, 2, 28.5, 20), ("nut", 80, 40, 40, 20), ("nut", 5, 6, 7, 8)]
    assert boxes == {"a.png": expected, "b.png": []}
    assert dataset.problems[0].message == "a <points> has no box"


def test_cvat_for_video(root):
    for frame in range(3):
        picture(root / "images" / f"frame_{frame:06}.PNG")
    box = '<box frame="{}" outside="{}" xtl="1" ytl="2" xbr="11" ybr="22"/>'.format
    meta = "<meta><task><stop_frame>2</stop_frame></task></meta>"
    put(root / "annotations.xml", f'<annotations>{meta}<track label="car">{box(0, 0)}{box(1, 1)}</track></annotations>')
    assert list(read(root)[0].values()) == [[("car", 1, 2, 10, 20)], [], []]


def test_a_cvat_project_keeps_its_subsets(root):
    image = '<image name="{}.png" subset="{}"><box label="a" xtl="1" ytl="2" xbr="11" ybr="22"/></image>'.format
    subsets = [(0, "Train"), (1, "Train"), (0, "Validation")]
    for number, subset in subsets:
        picture(root / "images" / subset / f"{number}.png")
    put(root / "annotations.xml", f"<annotations>{''.join(image(*one) for one in subsets)}</annotations>")
    splits = load_dataset(root).splits
    assert [[Path(file).parent.name for file in split.files] for split in splits.values()] == [
        ["Train", "Train"],
        ["Validation"],
    ]


def test_label_studio(root):
    def result(value, id_):
        return {"id": id_, "original_width": 400, "original_height": 200, "value": value}

    def task(address, *annotations):
        return {"data": {"image": address}, "annotations": annotations, "predictions": [{"result": [upright]}]}

    upright = result({"x": 10, "y": 10, "width": 20, "height": 50, "rectanglelabels": ["bolt"]}, "u")
    results = [
        result({"x": 50, "y": 10, "width": 20, "height": 10, "rotation": 90, "rectanglelabels": ["turned"]}, "t"),
        result({"points": [[0, 0], [10, 0], [10, 10]], "polygonlabels": ["nut"]}, "p"),
        result({"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "ellipselabels": ["nut"]}, "e"),
        result({"x": 1, "y": 2, "width": 3, "height": 4}, "two"),
        result({"x": 1, "y": 2, "width": 3, "height": 4, "labels": ["apart"]}, "two"),
        {"type": "choices", "value": {"choices": ["night"]}},
    ]
    tasks = [
        task("/data/upload/3/8f3a1c2b-a%20b.png", {"result": [upright]}, {"result": results}),
        task("/data/local-files/?d=pictures/c.png", {"result": [upright]}, {"result": [], "was_cancelled": True}),
        task("https://example.org/empty.png?key=1", {"result": []}),
        task("/data/upload/3/unlabelled.png"),
    ]
    for name in ("a b", "c", "empty", "unlabelled"):
        picture(root / "images" / f"{name}.png")
    put(root / "project-3.json", json.dumps(tasks))
    boxes, dataset = read(root)
    assert boxes == {
        "a b.png": [("turned", 90, 10, 10, 40), ("nut", 0, 0, 20, 10), ("nut", 80, 40, 40, 20), ("apart", 2, 2, 6, 4)],
        "c.png": [("bolt", 20, 10, 40, 50)],
        "empty.png": [],
    }
    assert [str(problem).rpartition("/")[2] for problem in dataset.problems] == ["unlabelled.png"]

    short = {"image": "c.png", "label": [upright["value"] | {"original_width": 200, "original_height": 100}]}
    put(root / "project-3.json", json.dumps([short]))
    assert read(root)[0] == {"c.png": [("bolt", 20, 10, 40, 50)]}


def test_kitti(root):
    for stage, name in (("training", "0"), ("training", "1"), ("testing", "0")):
        picture(root / stage / "image_2" / f"{name}.png")
    rows = "Car 0.00 0 -1.58 10.5 20 30.5 60 1.6 1.6 3.6 -0.6 1.7 46.7 -1.59\n"
    rows += "DontCare -1 -1 -10 100 10 150 30 -1 -1 -1 -1000 -1000 -1000 -10\n"
    for name in "01":
        put(root / "training" / "label_2" / f"{name}.txt", rows)
        put(root / "training" / "calib" / f"{name}.txt", "P0: 7.07e+02 0")
    boxes, dataset = read(root)
    assert (boxes["0.png"], dataset.names, dataset.problems) == ([("Car", 10.5, 20, 20, 40)], ["Car"], [])
    assert dataset.splits["val"].regions["xywh"].tolist() == [[100, 10, 50, 20]] * 2
    put(root / "ImageSets" / "train.txt", "0\n")
    put(root / "ImageSets" / "val.txt", "1\n")
    assert list(read(root)[0]) == ["1.png"]


def test_visdrone(root):
    picture(root / "images" / "a.png")
    put(root / "annotations" / "a.txt", "10,20,30,40,1,4,0,1,\r\n0,0,9,9,0,0,0,0\r\n50,0,9,9,1,11,0,0\r\n")
    boxes, dataset = read(root)
    assert (boxes["a.png"], len(dataset.names), len(dataset.splits["val"].regions)) == (
        [("car", 10, 20, 30, 40)],
        10,
        2,
    )


@pytest.mark.parametrize(
    "row",
    [
        "10.0,2e1,30.0,40.0,1.0,4.0,0.0,1.0",
        "10;20;30;40;1;4;0;1\n;;;;;;;",
        "10\t20\t30\t40\t1\t4\t0\t1",
        '"10", "20",30,40,1,4,0,1',
    ],
)
def test_visdrone_as_a_spreadsheet_saves_it(root, row):
    picture(root / "images" / "a.png")
    put(root / "annotations" / "a.txt", row)
    assert read(root)[0]["a.png"] == [("car", 10, 20, 30, 40)]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"train_labels.csv": "filename,xmin\n"}, r"not one that is read: \S+train_labels.csv"),
        ({"_annotations.createml.json": '[{"image": "0.png", "annotations": []}]'}, "createml.json"),
        ({"0.txt": "", "1.txt": "\n"}, "2 label files were found, and all are empty"),
        ({"0.xml": '<?xml version="1.0" encoding="gb2312"?><annotation/>'}, "0.xml: its encoding.*Save it as UTF-8"),
        ({"0.xml": "<annotation><path>螺栓</path></annotation>".encode("gbk")}, "0.xml: its encoding is not UTF-8"),
        ({"0.txt": "#REF!,2,30,40,1,4,0,1\n1,2,30,40,1,4,0,1"}, "0.txt:1: each of VisDrone's fields.*#REF!"),
        ({"0.json": '{"objects": []}'}, "0.json: not LabelMe's format"),
    ],
)
def test_a_refusal_names_the_label_files(root, files, words):
    for name in "01":
        picture(root / f"{name}.png")
    for name, content in files.items():
        put(root / name, content)
    with pytest.raises(UserError, match=words):
        load_dataset(root)
