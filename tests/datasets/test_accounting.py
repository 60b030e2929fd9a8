"""Whatever the layout: every file is used or named, no image is in two splits, and classes keep their meaning."""

import os
import shutil
from functools import cache
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from repyolo import UserError
from repyolo.utils.datasets import load_dataset, read_dataset
from repyolo.utils.datasets.names import match_classes
from repyolo.utils.datasets.similarity import SIDE, near_identical_pairs
from tests.datasets import forms
from tests.datasets.forms import put

ROW = "0 0.5 0.5 0.2 0.2\n"


def xml(name):
    sides = "<xmin>9</xmin><ymin>9</ymin><xmax>30</xmax><ymax>30</ymax>"
    return f"<annotation><object><name>{name}</name><bndbox>{sides}</bndbox></object></annotation>"


@cache
def scene(seed, shift=0, quality=90):
    pixels = cv2.resize(np.random.default_rng(seed).integers(0, 255, (9, 18, 3), np.uint8), (192, 64))
    Image.fromarray(pixels[:, shift : shift + 96]).save(encoded := BytesIO(), "JPEG", quality=quality)
    return encoded.getvalue()


def fill(root, folder, seeds, labels=None, name="{}"):
    for seed in seeds:
        put(root / "images" / folder / f"{name.format(seed)}.jpg", scene(seed))
        if labels != "":
            put(root / "labels" / (labels or folder) / f"{name.format(seed)}.txt", ROW)


def stems(dataset):
    return {name: sorted(Path(file).stem for file in split.files) for name, split in dataset.splits.items()}


def totals(dataset):
    return tuple(sum(counts) for counts in zip(*((len(s), len(s.boxes)) for s in dataset.splits.values()), strict=True))


def listing(root, name, seeds):
    return put(root / name, "".join(f"images/{seed}.jpg\n" for seed in seeds))


def test_validation_images_never_train_by_a_guess(root):
    fill(root, "", range(8))
    listing(root, "trainval.txt", range(8))
    listing(root, "val.txt", [6, 7])
    expected = {"train": list("012345"), "val": list("67")}
    assert stems(load_dataset(root)) == expected
    listing(root, "train.txt", [0, 0, *range(6)])
    assert stems(load_dataset(root)) == expected
    listing(root, "val.txt", range(8))
    assert [len(split) for split in load_dataset(root).splits.values()] == [6, 2]


@pytest.mark.parametrize("form", [forms.coco, forms.yolo])
def test_a_spare_json_changes_nothing_and_is_named(truth, root, said, form):
    form(truth, root)
    (root / "data.yaml").unlink(missing_ok=True)
    forms.coco_files(truth["train"] | truth["val"], root / "annotations" / "all.json", root.parent / "elsewhere")
    assert stems(load_dataset(root)) == {name: [image.stem for image in images] for name, images in truth.items()}
    assert "all.json" in said()


def test_an_overlap_that_the_yaml_asks_for_is_kept_and_said(root, said):
    fill(root, "", range(4))
    assert stems(load_dataset(put(root / "data.yaml", "train: [images, images/]\nval: images"))) == {
        "train": list("0123"),
        "val": list("0123"),
    }
    assert "data.yaml puts these images in the val split too" in said()
    assert f"train: 4 images, from {root / 'images'}" in said()


@pytest.mark.parametrize("val", ["../holdout/images", "/old/images/a", "[images/b, gone/images/a]"])
def test_a_missing_path_never_becomes_another_entrys(root, val):
    fill(root, "a", range(3))
    fill(root, "b", [3])
    with pytest.raises(UserError, match="was not found"):
        load_dataset(put(root / "data.yaml", f"train: images/a\nval: {val}"))


def test_nor_does_a_missing_folder_in_a_list(root):
    fill(root, "", range(3))
    listing(root, "train.txt", range(3))
    put(root / "val.txt", "holdout/images/0.jpg")
    with pytest.raises(UserError, match="'holdout/images' was not found"):
        load_dataset(root)


def test_layouts_that_names_alone_would_misread(root, tmp_path):
    for number, name in enumerate(["bus", "test_tube", "train"]):
        fill(root, name, range(3 * number, 3 * number + 3), labels=name.title())
    assert totals(load_dataset(root)) == (9, 9)

    fill(empty_val := tmp_path / "a", "train", range(5))
    put(empty_val / "images" / "val" / ".keep", "")
    for data in (
        empty_val,
        put(empty_val / "x.yml", "train: images/train\nval: images/val\ncitation: x\nvalid_idx: [0]"),
    ):
        assert [len(split) for split in load_dataset(data).splits.values()] == [4, 1]

    fill(beside := tmp_path / "b", "", range(5))
    put(beside / "training" / "pipeline.config", "")
    assert totals(load_dataset(beside)) == (5, 5)


def test_several_voc_years(truth, root):
    forms.voc(truth, root / "VOCdevkit")
    shutil.copytree(root / "VOCdevkit" / "VOC2007", root / "VOCdevkit" / "VOC2012")
    assert [len(split) for split in load_dataset(root).splits.values()] == [12, 12]


def test_labels_in_mixed_formats_and_spellings_are_all_read(root):
    names = {"a.jpg": "a.txt", "b.jpg": "b.xml", "c.jpg": "c.jpg.txt", "IMG_d.JPG": "img_D.txt"}
    for seed, (image, label) in enumerate(names.items()):
        put(root / image, scene(seed))
        put(root / label, xml("bolt") if label.endswith("xml") else ROW)
    with pytest.raises(UserError, match="nothing says which is which"):
        load_dataset(root)
    put(root / "classes.txt", "bolt")
    dataset = load_dataset(root)
    assert (totals(dataset), dataset.names, dataset.problems) == ((4, 4), ["bolt"], [])


def test_images_whose_labels_went_astray_do_not_become_background(root, said):
    fill(root, "", range(8))
    for seed in range(3):
        (root / "labels" / f"{seed}.txt").rename(root / "labels" / f"{seed}_jpg.txt")
    assert totals(load_dataset(root)) == (5, 5)
    assert "3 label files such as" in said()
    assert "label files with no image: 0_jpg.txt, 1_jpg.txt, 2_jpg.txt" in said()


def test_a_folder_without_any_labels_is_reported(root, said):
    fill(root, "day", range(9))
    fill(root, "night", [9, 10], labels="")
    put(root / "images" / "day" / "phone.HEIC", "")
    assert totals(read_dataset(root)) == (11, 9)
    load_dataset(root)
    assert f"no image in {root / 'images' / 'night'} has labels" in said()
    assert "is not read; convert it to JPEG, PNG or TIFF: phone.HEIC" in said()


def test_two_pictures_never_share_a_label_file(root, said):
    fill(root, "", range(5))
    put(root / "images" / "0.png", scene(9))
    put(root / "images" / "1.jpeg", scene(1, quality=50))
    assert sorted(stem for split in stems(load_dataset(root)).values() for stem in split) == list("1234")
    assert "different pictures share the label file" in said()


@pytest.mark.skipif(os.name != "posix", reason="makes symbolic links")
def test_links_do_not_repeat_images_and_copies_are_said(root, said):
    fill(root, "train/z", range(4))
    fill(root, "val", [4])
    (root / "images" / "train" / "latest").symlink_to("z")
    (root / "images" / "train" / "first.jpg").symlink_to("z/0.jpg")
    (root / "images" / "train" / "leak.jpg").symlink_to("../val/4.jpg")
    assert (stems(dataset := load_dataset(root)), totals(dataset)) == ({"train": list("0123"), "val": ["4"]}, (5, 5))
    fill(root, "val", [3])
    load_dataset(root, ["val"])
    assert "the val split has copies of these images" in said()


@pytest.mark.parametrize(
    ("name", "step"),
    [("clip{clip}/frame{frame}", 20), ("{clip}_mp4-{frame}", 20), ("cam{clip}_{frame}", 1), ("{frame}x{clip}", 0)],
)
def test_the_automatic_split_keeps_clips_and_look_alikes_on_one_side(root, name, step):
    clip_of = {}
    for clip in range(10):
        for frame in range(5):
            path = put(
                root / "images" / f"{name.format(clip=clip, frame=frame)}.jpg", scene(clip, step * frame, 90 - frame)
            )
            put(Path(str(path).replace("images", "labels")).with_suffix(".txt"), ROW)
            clip_of[str(path)] = clip
    train, val = ({clip_of[file] for file in split.files} for split in load_dataset(root).splits.values())
    assert (len(train), len(val)) == (8, 2)


def test_one_clip_gives_its_end_and_a_warning(root, said):
    for frame in range(20):
        put(root / f"{frame}.jpg", scene(0, frame))
        put(root / f"{frame}.txt", ROW)
    assert min(map(int, stems(load_dataset(root))["val"])) >= 14
    assert "frames of one clip" in said()


def test_look_alikes_are_found_among_many():
    random = np.random.default_rng(0)
    thumbnails = random.integers(30, 220, (20_000, SIDE * SIDE))
    thumbnails[-500:] = thumbnails[:500] + random.integers(-8, 9, (500, SIDE * SIDE)) + 20
    found = set(near_identical_pairs(thumbnails.astype(np.uint8)))
    assert found <= {(n, 19_500 + n) for n in range(500)}
    assert len(found) > 490


def class_of_first_box(dataset):
    return [dataset.names[split.boxes["cls"][0]] for split in dataset.splits.values()]


def test_class_lists_that_disagree_are_matched_by_name_or_refused(root):
    fill(root, "train", [0])
    fill(root, "val", [1])
    put(root / "labels" / "train" / "classes.txt", "bolt\nnut")
    put(root / "labels" / "val" / "classes.txt", "Nut\nbolt")
    assert class_of_first_box(load_dataset(root)) == ["bolt", "nut"]
    data = forms.description(root, "images/train", "images/val", "[nut, bolt]")
    assert class_of_first_box(load_dataset(data)) == ["bolt", "nut"]
    with pytest.raises(UserError, match=r"classes\.txt: it disagrees"):
        load_dataset(forms.description(root, "images/train", "images/val", "[Schraube, Mutter]"))

    for split in ("train", "val"):
        (root / "labels" / split / "classes.txt").unlink()
    put(root / "classes.txt", "bolt\nnut")
    assert load_dataset(data).names == ["Schraube", "Mutter"]
    with pytest.raises(UserError, match="another order"):
        load_dataset(forms.description(root, "images/train", "images/val", "[nut, bolt]"))


def test_digits_are_names_unless_the_dataset_has_none(root, tmp_path):
    fill(root, "train", [0])
    fill(root, "val", [1])
    named = load_dataset(forms.description(root, "images/train", "images/val", "['1', '0']"))
    assert class_of_first_box(match_classes(named, ["0", "1"], "model")[0]) == ["1", "1"]
    with pytest.raises(UserError, match="does not know 1"):
        match_classes(named, ["cat", "dog"], "model")
    unnamed = load_dataset(forms.description(root, "images/train", "images/val", "", "nc: 2"))
    assert class_of_first_box(match_classes(unnamed, ["1", "0"], "model")[0]) == ["1", "1"]


@pytest.mark.parametrize(("line", "message"), [("channels: 5", "'channels' must be"), ("chanels: 1", "'channels'")])
def test_a_key_that_would_change_the_result_is_not_passed_over(root, line, message):
    fill(root, "", range(3))
    with pytest.raises(UserError, match=message):
        load_dataset(put(root / "data.yaml", f"train: images\n{line}"))


FOLDERS = ["", "train", "val", "valid", "test", "trainval", "Train_old", "bus", "day/night", "train/a"]
PLACES = st.tuples(
    st.sampled_from(["images/{}", "{}/images", "{}", "set/images/{}"]),
    st.sampled_from(FOLDERS),
    st.sampled_from(["twin", "twin", "beside", "xml", "both", "none", "elsewhere", "renamed"]),
    st.sampled_from([".jpg", ".jpg", ".png", ".heic"]),
    st.integers(0, 3),
)
LISTS = st.dictionaries(
    st.sampled_from(["train", "val", "trainval", "test", "all"]), st.lists(st.integers(0, 99), min_size=1)
)


@settings(max_examples=250)
@given(st.lists(PLACES, min_size=2, max_size=7), LISTS | st.just({}))
def test_no_file_is_lost_and_no_image_is_in_two_splits(tmp_path, places, lists):
    shutil.rmtree(root := tmp_path / "generated", ignore_errors=True)
    put(root / "classes.txt", "bolt")
    images, labels = [], {}
    for pattern, name, labelling, suffix, first in places:
        folder = root / pattern.format(name).strip("/")
        twin = Path(str(folder).replace("/images", "/labels"))
        homes = {"twin": [twin], "beside": [folder], "both": [twin, folder], "elsewhere": [root / "misc"], "none": []}
        for stem in range(first, first + 3):
            images.append(put(folder / f"{stem}{suffix}", scene(len(images))))
            for home in homes.get(labelling, [twin]):
                file = f"{stem}{'_old' * (labelling == 'renamed')}.{'xml' if labelling == 'xml' else 'txt'}"
                labels[put(home / file, xml("bolt") if labelling == "xml" else ROW)] = stem
    readable = [image for image in images if image.suffix != ".heic"]
    for name, numbers in lists.items() if readable else ():
        put(root / f"{name}.txt", "\n".join(str(readable[n % len(readable)].relative_to(root)) for n in numbers))
    try:
        dataset = read_dataset(root)
    except UserError:
        return

    used = [file for split in dataset.splits.values() for file in split.files]
    assert len(used) == len(set(used))
    named = {file for problem in dataset.problems + dataset.notes for file in (problem.where, *problem.files)}
    assert set(map(str, images)) <= {*used, *named}
    # A label file that is not named must be the source of a box, or of one in an image that was named and left out.
    boxed = [
        Path(file) for split in dataset.splits.values() for file, n in zip(split.files, split.counts, strict=True) if n
    ]
    left_out = {Path(file) for problem in dataset.problems if problem.left_out for file in problem.files}
    for stem in set(labels.values()):
        unnamed = [path for path, own in labels.items() if own == stem and str(path) not in named]
        assert len(unnamed) <= sum(image.stem == str(stem) for image in {*boxed, *left_out})
