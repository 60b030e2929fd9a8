import io
import os
import zipfile

import pytest

import repyolo
from repyolo import UserError
from repyolo.utils.datasets import cache, indexing, load_dataset
from repyolo.utils.datasets.archives import download_dataset
from tests.datasets import forms
from tests.datasets.forms import boxes_by_image, expected_boxes, put
from tests.helpers import read_json


@pytest.fixture
def indexed(monkeypatch):
    """Caches even tiny, new datasets, and lists each source that is read afresh."""
    calls = []
    monkeypatch.setattr(cache, "IMAGES_WORTH_CACHING", 0)
    monkeypatch.setattr(cache, "CLOCK_TICK_NS", 0)
    monkeypatch.setattr(cache, "index", lambda *arguments: calls.append(arguments) or indexing.index(*arguments))
    return calls


def test_cache_is_used_and_every_correction_is_picked_up(truth, root, indexed, tmp_path):
    data, label = forms.yolo(truth, root), root / "labels" / "val" / "val0000.txt"

    def val():
        return boxes_by_image(load_dataset(data, ["val"]).splits["val"])

    put(label, "0 0.5 0.5 0.5 0.5")
    assert val() == val()
    assert len(indexed) == 2  # once for each split

    times = label.stat().st_atime_ns, label.stat().st_mtime_ns
    os.utime(put(label, "1 0.5 0.5 0.5 0.5"), ns=times)  # the same size and time, as after `cp -p`
    assert val()["val0000.jpg"][0][0] == 1
    label.unlink()
    assert val()["val0000.jpg"] == []
    put(label.parents[2] / "images" / "val" / label.name, "2 0.5 0.5 0.5 0.5")
    assert val()["val0000.jpg"][0][0] == 2
    put(root / "images" / "val" / "more" / "new.jpg", next(iter(truth["val"])))
    assert "new.jpg" in val()

    for path in (tmp_path / "cache").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert len(val()) == 7


def test_the_cache_outlives_changes_beside_the_dataset_but_not_a_new_folder_of_labels(truth, root, indexed):
    image = next(iter(truth["val"]))
    put(root / "images" / "a.jpg", image)
    put(root / "images" / "a.txt", "0 0.5 0.5 0.5 0.5")
    data = put(root / "data.yaml", "val: images\nnc: 2")
    load_dataset(data, ["val"])
    put(root.parent / "train.log", "")
    load_dataset(data, ["val"])
    assert len(indexed) == 1
    put(root / "labels" / "a.txt", "1 0.5 0.5 0.5 0.5")
    assert load_dataset(data, ["val"]).splits["val"].boxes["cls"].tolist() == [1]


def test_checking_images_in_several_processes_gives_the_same(truth, root, monkeypatch):
    monkeypatch.setattr(indexing, "IMAGES_WORTH_A_POOL", 0)
    assert boxes_by_image(load_dataset(forms.coco(truth, root)).splits["val"]) == expected_boxes(truth["val"])


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("ranges", [True, False])
def test_download_resumes_unpacks_and_is_not_repeated(truth, root, server, tmp_path, ranges):
    forms.coco(truth, root)
    for folder in root.iterdir():
        server.files[f"/{folder.name}.zip"] = zipped(
            {f"{folder.name}/{f.name}": f.read_bytes() for f in folder.iterdir()}
        )
    data = put(tmp_path / "set.yaml", f"path: fetched\ndownload: {[server.url + name for name in server.files]}")
    with pytest.raises(UserError, match="Add --download"):
        load_dataset(data)

    server.cut_at, server.ranges = 900, ranges
    with pytest.raises(UserError, match="download failed"):
        download_dataset(data)
    server.cut_at = None
    for _ in range(2):
        report = read_json(repyolo.train(data=data, download=True, check_data=True) / "dataset.json")
        assert report["splits"]["train"]["images"] == 6
    assert [asked for _, asked in server.requests] == [None, "bytes=900-", None, None]
    assert not list(tmp_path.rglob("*.zip*"))


def test_unpacking_stays_inside_and_replaces_nothing(server, root, tmp_path):
    put(root / "mine.txt", "mine")
    server.files = {"/a.zip": zipped({"mine.txt": "theirs"}), "/b.zip": zipped({"fine.txt": "", "../outside.txt": ""})}
    with pytest.raises(UserError, match=r"outside\.txt' would be written outside"):
        download_dataset(
            put(tmp_path / "set.yaml", f"path: dataset\ndownload: [{server.url}/a.zip, {server.url}/b.zip]")
        )
    assert [(path.name, path.read_text()) for path in tmp_path.rglob("*.txt")] == [("mine.txt", "mine")]


def test_a_download_script_is_never_run(tmp_path):
    with pytest.raises(UserError, match="never run"):
        download_dataset(put(tmp_path / "set.yaml", "path: x\ndownload: mkdir ran"))
    assert not os.path.exists("ran")
