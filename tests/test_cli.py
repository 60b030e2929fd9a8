import re
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest

import repyolo
from repyolo import UserError
from repyolo.api import JOBS
from repyolo.cli import parse
from repyolo.options import flag_name
from tests.helpers import ROOT, run_script


@pytest.mark.parametrize(
    ("job", "line", "expected"),
    [
        (
            "train",
            "--workers 8 --device 0,1 --sync-bn --batch 32 --img 640 512 --weights '' --save_period 5 --local_rank=1",
            {
                "workers": 8,
                "device": "0,1",
                "sync_bn": True,
                "batch_size": 32,
                "img_size": [640, 512],
                "save_period": 5,
                "local_rank": 1,
            },
        ),
        (
            "train",
            "--resume --epoch 3 --freeze 50 --batch-size -1",
            {"resume": "latest", "epochs": 3, "freeze": [50], "batch_size": -1},
        ),
        (
            "val",
            "--img 640 --conf 0.01 --iou 0.6 --no-trace",
            {"img_size": [640], "conf_thres": 0.01, "iou_thres": 0.6, "no_trace": True},
        ),
        ("detect", "--source 0 --class 0 2 --name=a_b", {"source": ["0"], "classes": ["0", "2"], "name": "a_b"}),
        (
            "export",
            "--grid --include-nms --topk-all 50 --no-fuse",
            {"grid": True, "end2end": True, "topk_all": 50, "fuse": False},
        ),
    ],
)
def test_yolov7s_spellings(job, line, expected):
    assert parse(JOBS[job].options, shlex.split(line)).changed() == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data x --quad", "--quad is not supported"),
        ("train --data x --upload_dataset", "--upload_dataset is not supported"),
        ("train --data x --epohcs 3", "Did you mean '--epochs'"),
        ("train --data x --epochs 0", "--epochs 0: must be 1 or more"),
        ("train --data missing/data.yaml", "missing/data.yaml: no such file"),
        ("train", "--data is required"),
        ("val --weights gone.pt --data x", "gone.pt: no such file"),
        ("val --weights a --data x --task study", "--task study: not supported"),
        ("val --weights a --data x --save-hybrid", "--save-hybrid is not supported"),
        ("detect --weights a.pt b.pt --source x", "'b.pt' belongs to no flag"),
        ("detect --weights a --source x --conf 25", "must be from 0 to 1"),
    ],
)
def test_mistakes_get_one_line(refusal, line, message):
    printed = refusal(*line.split())
    assert message in printed
    assert len(printed.splitlines()) == 1


def test_a_script_exits_with_2_and_no_traceback():
    result = run_script("export.py", "--weights", "gone.pt")
    assert (result.returncode, result.stderr) == (2, "error: gone.pt: no such file.\n")


def test_the_api_checks_its_keywords():
    with pytest.raises(UserError, match="Did you mean 'epochs'"):
        repyolo.train(data="x", epoch=3)


@pytest.mark.parametrize("job", JOBS)
def test_help_lists_every_flag_and_loads_nothing_heavy(job):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / f"{job}.py", "--help"], capture_output=True, text=True
    )
    assert all(flag_name(declared.name) in result.stdout for declared in fields(JOBS[job].options))
    assert not re.search(r"\| +(torch|numpy|cv2)$", result.stderr, re.MULTILINE)
