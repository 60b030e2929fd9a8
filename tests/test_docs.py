"""Every command in the docs runs: as written, but on tiny files, briefly, and on the CPU."""

import re
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import cv2
import pytest
import timm
from safetensors.torch import save_file

from repyolo import load_model
from repyolo.api import JOBS, start
from repyolo.cli import parse
from repyolo.evaluation import speed
from repyolo.inference import job as detection
from repyolo.models.cfg import read_cfg
from repyolo.models.checkpoints.native import save_checkpoint
from repyolo.training import model_setup
from repyolo.utils.datasets import archives
from tests.datasets import forms
from tests.helpers import ROOT, narrow_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    text = page.read_text().replace("\\\n", "")
    found = re.findall(r"^(?:python|torchrun)\b.*? (train|val|export|detect)\.py (.*)", text, re.MULTILINE)
    return [(job, shlex.split(line, comments=True)) for job, line in found]


@pytest.fixture
def _named_files(best, shapes, monkeypatch):
    """What the docs' commands mention."""
    truth = forms.read_truth(shapes)
    for folder in (".", "my-export", "bccd", "runs/shapes"):
        forms.yolo(truth, Path(folder))
    forms.coco(truth, Path("coco"))
    forms.coco_files(truth["val"], Path("coco/annotations/image_info_test-dev2017.json"), Path("coco/test2017"))
    for name in ("best.pt", "large.pt"):
        shutil.copy(best, name)
    for name in ("yolov7.pt", "yolov7-tiny.pt", "yolov7_training.pt"):
        save_checkpoint(narrow_model("yolov7-tiny", load_model(best).names), name)
    image = next(iter(truth["val"]))
    for name in ("photos/a.jpg", "more/b/c.jpg", "street.jpg", "aerial.tif"):
        forms.put(Path(name), image)
    for name in ("clip.mp4", "video.mp4"):
        writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"mp4v"), 12, (320, 240))
        writer.write(cv2.imread(str(image)))
        writer.release()

    def from_the_hub(repo_id, *_, **__):
        save_file(timm.create_model(repo_id.removeprefix("timm/")).state_dict(), "model.safetensors")
        return "model.safetensors"

    for target in ("huggingface_hub", "timm.models._hub"):
        monkeypatch.setattr(f"{target}.hf_hub_download", from_the_hub)
    monkeypatch.setattr(archives, "download", lambda url, _: pytest.fail(f"{url} is here already"))
    monkeypatch.setattr(cv2, "VideoCapture", lambda _, real=cv2.VideoCapture: real("clip.mp4"))
    monkeypatch.setattr(detection, "_check_window", lambda: None)
    monkeypatch.setattr(detection, "_show", lambda _: True)
    monkeypatch.setattr(model_setup, "read_cfg", lambda name: read_cfg(name) | {"width_multiple": 0.0625})
    monkeypatch.setattr(speed, "SECONDS_TO_COMPARE", 0)
    monkeypatch.setattr(speed, "SECONDS_ALONE", 0)


def made_small(job, options):
    changes = {"device": "cpu", "plots": False, "workers": 0}
    if job == "train":
        changes |= {"epochs": 2 if options.resume else 1, "time": 0}
        changes |= {} if options.resume else {"batch_size": 4, "img_size": options.img_size and [128]}
        if not (options.resume or options.weights or options.img_size):
            changes["img_size"] = [128]
    elif job == "export":
        changes |= {"max_drop": 0.9} if options.int8 else {}
        changes |= {"img_size": [128]} if options.img_size else {}
    if getattr(options, "classes", None):
        changes["classes"] = ["circle"]
    vars(options).update({name: changes[name] for name in changes.keys() & {one.name for one in fields(options)}})
    return options


@pytest.mark.usefixtures("_named_files")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_every_documented_command_runs(page):
    for job, arguments in commands(page):
        if "best.onnx" in arguments and not Path("best.onnx").exists():
            start("export", parse(JOBS["export"].options, ["--weights", "best.pt", "--opset", "17"]))
        result = start(job, made_small(job, parse(JOBS[job].options, arguments)))
        assert (
            result["models"]
            if job == "val"
            else all(path.exists() for path in (result if job == "export" else [result]))
        )


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], anchor
