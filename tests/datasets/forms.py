"""One small dataset, written in every form that people have. Each writer returns what to give to `--data`."""

import json
import shutil
from pathlib import Path

import numpy as np

from repyolo.shapes import HEIGHT, NAMES, WIDTH

SPLITS = ("train", "val")


def read_truth(shapes, count=6):
    """{split: {image: [(class, x, y, width, height) in pixels]}}, read without the product's readers."""
    truth = {split: {} for split in SPLITS}
    for split in SPLITS:
        for image in sorted((shapes.parent / "images" / split).iterdir())[:count]:
            rows = np.loadtxt(shapes.parent / "labels" / split / f"{image.stem}.txt") * [
                1,
                WIDTH,
                HEIGHT,
                WIDTH,
                HEIGHT,
            ]
            rows[:, 1:3] -= rows[:, 3:] / 2
            truth[split][image] = rows.round().astype(int).tolist()
    return truth


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        shutil.copy(content, path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def yolo_text(boxes):
    rows = ((c, (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT) for c, x, y, w, h in boxes)
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def yolo_files(images, image_folder, label_folder):
    for image, boxes in images.items():
        put(image_folder / image.name, image)
        put(label_folder / f"{image.stem}.txt", yolo_text(boxes))


def coco_files(images, path, image_folder, ids=(1, 2, 3), prefix="", as_id=int, parent=False):
    categories = [{"id": id_, "name": name, "supercategory": "shapes"} for id_, name in zip(ids, NAMES, strict=True)]
    content = {"categories": [{"id": 0, "name": "shapes", "supercategory": "none"}] * parent + categories[::-1]}
    content |= {"images": [], "annotations": []}
    for number, (image, boxes) in enumerate(images.items()):
        put(image_folder / image.name, image)
        content["images"].append(
            {"id": as_id(number), "file_name": prefix + image.name, "width": WIDTH, "height": HEIGHT}
        )
        for cls, *box in boxes:
            annotation = {
                "id": len(content["annotations"]),
                "image_id": as_id(number),
                "category_id": ids[cls],
                "bbox": box,
            }
            content["annotations"].append(annotation)
    return put(path, json.dumps(content, indent=1))


def voc_xml(boxes, extra=""):
    objects = "".join(
        f"<object><name>{NAMES[c]}</name>{extra}\n<bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
        for c, x, y, w, h in boxes
    )
    return f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>"


def description(root, train, val, names="[circle, square, triangle]", more=""):
    return put(root / "data.yaml", f"train: {train}\nval: {val}\nnames: {names}\n{more}")


def yolo(truth, root):
    for split, images in truth.items():
        yolo_files(images, root / "images" / split, root / "labels" / split)
    return description(root, "images/train", "images/val")


def yolo_folder_with_classes_file(truth, root):
    yolo(truth, root).unlink()
    put(root / "labels" / "train" / "classes.txt", "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n")
    return root


def yolo_below_another_images_folder(truth, root):
    return yolo(truth, root / "images" / "my set [v2.1]")


def yolo_inside_an_archive_folder(truth, root):
    yolo(truth, root / "export")
    put(root / "__MACOSX" / "export" / "._data.yaml", b"\0\5")
    return root


def yolo_stale_windows_paths_and_a_name_map(truth, root):
    yolo(truth, root)
    names = "{2: triangle, 0: circle, 1: square}"
    return description(root, r"C:\Users\x\set\images\train", r".\images\valid", names, "path: /home/x/gone\ntest:\n")


def yolo_path_key(truth, root):
    yolo(truth, root / "sets" / "shapes")
    return description(root / "configs", "images/train", "images/val", more="path: ../sets/shapes\ndownload: exit 1")


def yolo_roboflow(truth, root):
    for split, folder in (("train", "train"), ("val", "valid")):
        yolo_files(truth[split], root / "set" / folder / "images", root / "set" / folder / "labels")
    put(root / "train" / "images" / "decoy.jpg", next(iter(truth["val"])))
    return description(root / "set", "../train/images", "../valid/images", more="test: ../test/images\nnc: 3")


def yolo_labels_beside_images_in_several_folders(truth, root):
    items = list(truth["train"].items())
    for folder, images in (("a", dict(items[:2])), ("b", dict(items[2:])), ("val", truth["val"])):
        yolo_files(images, root / folder, root / folder)
    return description(root, "[a, b]", "val")


def yolo_lists(truth, root):
    yolo(truth, root)
    put(root / "train.txt", "".join(f"./images/train/{image.name}\r\n" for image in truth["train"]))
    put(root / "val.txt", "".join(f"D:\\old\\images\\val\\{image.name} \n\n" for image in truth["val"]))
    return description(root, "train.txt", "val.txt")


def darknet(truth, root):
    for split, images in truth.items():
        yolo_files(images, root / f"obj_{split}_data", root / f"obj_{split}_data")
        put(root / f"{split}.txt", "".join(f"data/obj_{split}_data/{image.name}\n" for image in images))
    put(root / "obj.names", "\n".join(NAMES))
    put(
        root / "obj.data",
        "classes = 3\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\nbackup = b/\n",
    )
    return root


def coco(truth, root):
    for split, images in truth.items():
        coco_files(images, root / "annotations" / f"instances_{split}2017.json", root / f"{split}2017", ids=(1, 7, 90))
        put(root / "annotations" / f"captions_{split}2017.json", "{}")
    return root


def coco_by_its_json(truth, root):
    return coco(truth, root) / "annotations" / "instances_train2017.json"


def coco_by_image_folders(truth, root):
    return description(coco(truth, root), "train2017", "val2017")


def coco_prepared_for_yolov7(truth, root):
    for split, images in truth.items():
        yolo_files(images, root / "coco" / "images" / f"{split}2017", root / "coco" / "labels" / f"{split}2017")
        put(root / "coco" / f"{split}2017.txt", "".join(f"./images/{split}2017/{image.name}\n" for image in images))
    json_path = root / "coco" / "annotations" / "instances_val2017.json"
    coco_files(truth["val"], json_path, root / "coco" / "images" / "val2017", ids=(1, 7, 90))
    return description(root, "./coco/train2017.txt", "./coco/val2017.txt", more="download: bash get.sh")


def coco_prepared_for_yolov7_by_its_folder(truth, root):
    return coco_prepared_for_yolov7(truth, root).parent / "coco"


def coco_roboflow(truth, root):
    for split, folder in (("train", "train"), ("val", "valid")):
        coco_files(truth[split], root / folder / "_annotations.coco.json", root / folder, parent=True)
    return root


def coco_cvat_with_string_ids(truth, root):
    for split, name in (("train", "Train"), ("val", "Validation")):
        path = root / "annotations" / f"instances_{name}.json"
        coco_files(truth[split], path, root / "images" / name, ids=("0", "2", "10"), as_id="img-{}".format)
        put(path, "\ufeff" + path.read_text())
    return root


def voc(truth, root):
    for split, images in truth.items():
        for image, boxes in images.items():
            put(root / "VOC2007" / "JPEGImages" / image.name, image)
            put(root / "VOC2007" / "Annotations" / f"{image.stem}.xml", voc_xml(boxes))
        put(root / "VOC2007" / "ImageSets" / "Main" / f"{split}.txt", "\n".join(image.stem for image in images))
        put(root / "VOC2007" / "ImageSets" / "Main" / f"circle_{split}.txt", "nonsense -1")
    return root


def voc_beside_images(truth, root):
    for split, images in truth.items():
        for image, boxes in images.items():
            put(root / split / image.name, image)
            put(root / split / f"{image.stem}.xml", voc_xml(boxes))
    return root


def cvat_unsplit(images, root):
    coco_files(images, root / "annotations" / "instances_default.json", root / "images" / "default")
    return root


def label_studio_unsplit(images, root):
    coco_files(
        images, root / "result.json", root / "images", ids=(0, 1, 2), prefix="../../label-studio/media/upload/3/"
    )
    return root


def yolo_unsplit(images, root):
    yolo_files(images, root / "images", root / "labels")
    put(root / "classes.txt", "\n".join(NAMES))
    put(root / "notes.json", '{"categories": []}')
    return root


SPLIT_FORMS = [
    yolo,
    yolo_folder_with_classes_file,
    yolo_below_another_images_folder,
    yolo_inside_an_archive_folder,
    yolo_stale_windows_paths_and_a_name_map,
    yolo_path_key,
    yolo_roboflow,
    yolo_labels_beside_images_in_several_folders,
    yolo_lists,
    darknet,
    coco,
    coco_by_its_json,
    coco_by_image_folders,
    coco_prepared_for_yolov7,
    coco_prepared_for_yolov7_by_its_folder,
    coco_roboflow,
    coco_cvat_with_string_ids,
    voc,
    voc_beside_images,
]
UNSPLIT_FORMS = [cvat_unsplit, label_studio_unsplit, yolo_unsplit]


def boxes_by_image(split):
    return {
        Path(file).name: sorted([int(box["cls"]), *box["xywh"].round(2).tolist()] for box in split.boxes_of(index))
        for index, file in enumerate(split.files)
    }


def expected_boxes(images):
    return {image.name: sorted(boxes) for image, boxes in images.items()}
