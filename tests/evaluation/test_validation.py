import contextlib
import io
import subprocess
import sys
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import repyolo
from repyolo import load_model
from repyolo.models.checkpoints.native import save_checkpoint
from repyolo.utils.metrics import FIGURES
from repyolo.utils.system.timing import time_in_turns
from tests.datasets import forms
from tests.helpers import SHARED, history, narrow_model, needs_shared, read_json


def reference_figures(annotations, results):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()


def test_unfused_beside_fused(best, shapes, trained_run, said):
    results = repyolo.validate(weights=best, data=shapes, verbose=True, save_txt=True, save_conf=True, device="cpu")
    unfused, fused = results["models"]
    assert read_json("runs/val/exp/results.json") == results
    assert (unfused["name"], fused["name"]) == ("unfused", "fused")
    assert fused["ap"] == pytest.approx(unfused["ap"], abs=1e-4)
    assert fused["ap"] == pytest.approx(max(float(row["ap"]) for row in history(trained_run)), abs=1e-6)
    assert fused["params"] < unfused["params"]
    assert fused["size_mb"] < unfused["size_mb"]
    assert fused["fps"] > fused["image_to_boxes_fps"] > 0
    for title in (
        *FIGURES.values(),
        "triangle",
        "precision",
        "GFLOPs",
        "FPS",
        "NMS, ms",
        "parameters",
        "size, MB",
        "change",
    ):
        assert title in said()
    assert len(Path("runs/val/exp/labels/val0000.txt").read_text().splitlines()[0].split()) == 6
    assert Path("runs/val/exp/comparison.png").exists()


def test_stages(best, shapes):
    rows = repyolo.validate(weights=best, data=shapes, stages=True, plots=False)["models"]
    assert [row["name"] for row in rows] == ["unfused", "+Conv+BN", "+RepConv", "+head", "fused"]
    assert rows[0]["params"] > rows[1]["params"] > rows[2]["params"] > rows[3]["params"] == rows[4]["params"]


def test_options_that_must_and_must_not_change_ap(best, shapes):
    (fused,) = repyolo.export(weights=best, format="pt")

    def ap(**options):
        return repyolo.validate(weights=fused, data=shapes, **options)["models"][0]["ap"]

    plain = ap()
    assert [ap(batch_size=1), ap(batch_size=5), ap(evaluator="pycocotools")] == pytest.approx([plain] * 3, abs=1e-6)
    assert ap(conf_thres=1) == 0
    for changed in (
        ap(augment=True),
        ap(single_cls=True),
        ap(task="train"),
        ap(precision="bfloat16"),
    ):
        assert changed != plain
        assert changed == pytest.approx(plain, abs=0.2)


def test_pycocotools_scores_the_saved_json_the_same(best, shapes, tmp_path):
    path = forms.coco(forms.read_truth(shapes), tmp_path / "coco") / "annotations" / "instances_val2017.json"
    content = read_json(path) | {"info": {}}
    for number, annotation in enumerate(content["annotations"], 1):
        annotation |= {"id": number, "area": 0.6 * annotation["bbox"][2] ** 2, "iscrowd": int(number % 9 == 0)}
    forms.put(path, forms.json.dumps(content))
    row = repyolo.validate(weights=best, data=path, save_json=True, plots=False)["models"][1]
    assert row["ap"] > 0.3
    assert [-1 if row[key] is None else row[key] for key in FIGURES] == pytest.approx(
        reference_figures(path, row["predictions"]), abs=1e-12
    )


@needs_shared
def test_yolov7s_checkpoint_has_its_stated_ap():
    weights, data = SHARED / "upstream" / "yolov7-tiny-bccd.pt", SHARED / "datasets" / "bccd"
    for row in repyolo.validate(weights=weights, data=data, img_size=320, plots=False)["models"]:
        assert (row["ap"], row["ap50"]) == pytest.approx((0.551, 0.890), abs=0.005)


def test_class_count_mismatch(shapes, refusal):
    save_checkpoint(narrow_model("repyolo-n", ["cat", "dog"]), "pets.pt")
    assert "has 3 classes and pets.pt has 2" in refusal("val", "--weights", "pets.pt", "--data", shapes)


def test_rivals_are_warmed_up_and_take_turns():
    order = []

    def job(name):
        return lambda _: (order.append(name) or phase for phase in ("first", "second"))

    timings = time_in_turns([job("a"), job("b")], seconds_each=0)
    assert "".join(order) == "aabb" * 7
    assert {phase: len(timing.times_ms) for phase, timing in timings[0].items()} == {
        "first": 5,
        "second": 5,
        "total": 5,
    }


def test_a_crowded_dataset_raises_the_caps_and_says_so(best, shapes, said):
    data = forms.put(
        Path("crowd/labels/a.txt"), forms.yolo_text([(n % 3 // 2 * 2, n, n % 200, 9, 9) for n in range(300)])
    )
    forms.put(Path("crowd/images/a.jpg"), shapes.parent / "images" / "val" / "val0000.jpg")
    results = repyolo.validate(weights=best, data=data.parents[1], conf_thres=0, save_txt=True, plots=False)
    assert (results["max_det"], results["max_scored"]) == (900, 900)
    assert len(Path("runs/val/exp/labels/a.txt").read_text().splitlines()) == 900
    assert "AR@900" in said()
    assert "up to 900 detections in an image" in said()


def test_a_folder_without_splits_is_scored_whole_unless_it_trained_the_model(best, shapes, said):
    forms.yolo_unsplit(forms.read_truth(shapes, 20)["train"], Path("mine"))
    assert repyolo.validate(weights=best, data="mine", plots=False)["images"] == 20
    tuned = repyolo.train(data="mine", weights=best, epochs=1, plots=False)
    (exported,) = repyolo.export(weights=tuned / "weights" / "best.pt", format="torchscript", img_size=[128, 160])

    unrecorded = load_model(tuned / "weights" / "best.pt")
    unrecorded.held_out = ""  # as in the first release's checkpoints
    save_checkpoint(unrecorded, tuned / "weights" / "old.pt")
    assert repyolo.validate(weights=tuned / "weights" / "old.pt", data="mine", plots=False)["images"] == 4

    Path("mine").rename("moved")
    forms.yolo_unsplit(forms.read_truth(shapes)["val"], Path("moved"))
    for weights in (tuned / "weights" / "best.pt", exported, [best, exported]):
        results = repyolo.validate(weights=weights, data="moved", plots=False)
        assert results["images"] == 4
        assert results["models"][-1]["ap"] == pytest.approx(float(history(tuned)[0]["ap"]), abs=1e-4)
    assert "val: 4 images, set aside in training from" in said()
    forms.yolo_unsplit(forms.read_truth(shapes)["val"], Path("other"))
    assert repyolo.validate(weights=exported, data="other")["images"] == 6


def test_the_objects_of_a_corrupt_image_are_not_counted_as_missed(best, shapes, said):
    data = forms.yolo(forms.read_truth(shapes), Path("set").absolute())
    cut = Path("set/images/val/val0000.jpg")
    cut.write_bytes(cut.read_bytes()[:2000] + b"\xff\xd9")
    damaged = repyolo.validate(weights=best, data=data, plots=False)
    assert "val0000.jpg: corrupt" in said()
    cut.unlink()
    assert damaged["images"] == 5
    assert damaged["models"][0]["ap"] == repyolo.validate(weights=best, data=data, plots=False)["models"][0]["ap"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory as Linux gives it")
def test_the_most_classes_fit_in_memory(quick):
    data = forms.description(
        Path(), quick["data"].parent / "images/train", quick["data"].parent / "images/val", "", "nc: 50000"
    )
    code = f"""
import repyolo
from repyolo import load_model
run = repyolo.train(data={str(data)!r}, cfg={str(quick["cfg"])!r}, img_size=64, epochs=1, batch_size=4, device="cpu")
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 3 * 2**20
