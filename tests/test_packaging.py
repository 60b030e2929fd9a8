import os
import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial

import pytest

from repyolo.options import TrainOptions
from repyolo.training.launcher import as_arguments
from tests.helpers import ROOT, read_json

FOLDERS = ("repyolo", "models", "utils", "cfg", "data")


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("utils", r"repyolo\.utils"), ("models", r"repyolo\.(models|utils(?!\.datasets))"), ("repyolo", "repyolo")],
)
def test_imports_go_one_way_and_have_one_spelling(folder, allowed):
    for path in (ROOT / folder).rglob("*.py"):
        for module in re.findall(
            r"^\s*(?:from|import) ((?:repyolo|models|utils|\.)[\w.]*)", path.read_text(), re.MULTILINE
        ):
            assert re.match(allowed, module), f"{path} imports {module}"


@pytest.mark.parametrize("has_links", [True, False])
def test_a_clone_has_each_class_once(has_links, tmp_path):
    for name in (*FOLDERS, "train.py"):
        copy = partial(shutil.copytree, symlinks=True) if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, tmp_path / name)
    if not has_links:  # as git on Windows leaves them
        for name in FOLDERS[1:]:
            (tmp_path / "repyolo" / name).unlink()
            (tmp_path / "repyolo" / name).write_text(f"../{name}")
    code = """
import importlib.util, os, sys
sys.meta_path[:] = [one for one in sys.meta_path if "editable" not in str(one).lower()]
from models.common import RepConv
from utils.system.errors import UserError
import repyolo.models.cfg, repyolo.models.common
assert RepConv is repyolo.models.common.RepConv and UserError is repyolo.UserError
assert repyolo.models.common.__file__.startswith(os.getcwd()) and repyolo.models.cfg.read_cfg("repyolo-n")
assert not any(importlib.util.find_spec(f"repyolo.{name}") for name in ("repyolo", "train"))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_commands_work_beside_a_users_own_modules(source, tmp_path, quick):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(
        ROOT,
        clone,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "build", "runs", "coco", "*.egg-info", "__pycache__", "*.pt"),
    )
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "--wheel", "--no-isolation", clone], check=True, capture_output=True
        )
        (wanted,) = clone.glob("dist/*.whl")
        shipped = {name for name in zipfile.ZipFile(wanted).namelist() if "dist-info" not in name}
        sources = [
            path.relative_to(clone) for folder in FOLDERS for path in (clone / folder).rglob("*") if path.is_file()
        ]
        assert shipped == {"repyolo/" + path.as_posix().removeprefix("repyolo/") for path in sources}
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "x"],
        ):
            subprocess.run(["git", *step], cwd=clone, check=True, capture_output=True)
        wanted = f"git+{clone.as_uri()}"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
    ]
    subprocess.run([*install, wanted], check=True, capture_output=True)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "repyolo"}

    for name in ("utils.py", "models.py"):
        (tmp_path / "cwd" / name).write_text("raise SystemExit('the user has their own')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "cwd"), str(site)])}
    where = subprocess.check_output(
        [sys.executable, "-c", "import repyolo.models as m; print(m.__file__)"], env=environment
    )
    assert str(site) in where.decode()
    best = "runs/train/exp/weights/best.pt"
    for arguments in (
        ["train", *as_arguments(TrainOptions(**quick | {"cfg": "", "hyp": "data/hyp.scratch.tiny.yaml"}))],
        ["export", "--weights", best, "--fuse", "--format", "pt"],
        ["val", "--weights", best, "--data", quick["data"], "--no-plots"],
    ):
        subprocess.run([site / "bin" / "repyolo", *arguments], env=environment, check=True, capture_output=True)
    assert len(read_json("runs/val/exp/results.json")["models"]) == 2
