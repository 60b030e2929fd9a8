"""Runs that are stopped, killed, resumed and spread over processes."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import repyolo
from repyolo import UserError
from repyolo.cli import parse
from repyolo.options import TrainOptions
from repyolo.training.launcher import as_arguments, launch
from tests.helpers import ROOT, assert_same_weights, command, history, wait_for

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")

# Runs train.py, and then keeps what this rank ended with.
KEEPING_WEIGHTS = f"""
import os, sys, torch
sys.path.insert(0, {str(ROOT)!r})
from repyolo.cli import run
from repyolo.training.trainer import Trainer

def keeping(self, real=Trainer.run):
    real(self)
    torch.save([p.detach() for p in self.step.model.parameters()], f"rank{{os.environ['RANK']}}.pt")

Trainer.run = keeping
run("train")
"""


def arguments(options):
    return as_arguments(TrainOptions(**options))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_ten_kills_change_nothing(quick):
    options, run = quick | {"epochs": 40, "image_weights": True}, Path("runs/train/exp")
    last, chance, kills_while_saving = run / "weights" / "last.pt", random.Random(0), 0
    context = multiprocessing.get_context("forkserver")  # loads torch once for all eleven processes
    context.set_forkserver_preload(["repyolo.training.job", "torch._dynamo", "torch.utils.tensorboard"])
    for attempt in range(11):
        saved = last.stat().st_mtime_ns if attempt else 0
        process = context.Process(target=repyolo.train, kwargs=options | {"resume": attempt > 0})
        process.start()
        if attempt == 10:
            process.join()
            break
        wait_for(lambda saved=saved: last.exists() and last.stat().st_mtime_ns > saved)
        scratch = last.with_name(f".last.{process.pid}.partial.pt")
        if attempt % 2:
            time.sleep(chance.uniform(0, 0.15))
        else:
            while not scratch.exists() and process.is_alive():
                pass
        process.kill()
        process.join()
        kills_while_saving += scratch.exists()
        assert process.exitcode == -signal.SIGKILL
        epochs = len(torch.load(last, weights_only=True)["training"]["progress"]["history"])
        assert epochs - 1 <= (len(history(run)) if (run / "results.csv").exists() else 0) <= epochs

    unbroken = repyolo.train(**options)
    assert kills_while_saving > 0
    assert_same_weights(run, unbroken)
    assert [row["box_loss"] for row in history(run)] == [row["box_loss"] for row in history(unbroken)]
    assert not list(run.rglob("*partial*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command(quick, shapes, number):
    options, run = (
        quick | {"data": shapes, "epochs": 3, "workers": 1, "hyp": "hyp.scratch.tiny"},
        Path("runs/train/exp"),
    )
    process = subprocess.Popen(
        command("train.py", *arguments(options)), stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_for((run / "results.csv").exists)
    time.sleep(0.1)
    os.killpg(process.pid, number)  # as a terminal or a scheduler does
    message = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert f"train.py --resume {run / 'weights' / 'last.pt'}" in message
    assert "Traceback" not in message
    assert_same_weights(repyolo.train(resume=True, device="cpu"), repyolo.train(**options))


def test_extending_and_what_resume_refuses(quick, tmp_path, monkeypatch, said):
    run = repyolo.train(**quick).absolute()
    last = run / "weights" / "last.pt"
    monkeypatch.chdir(tmp_path)
    assert len(history(repyolo.train(resume=last, device="cpu"))) == 2
    assert "give a larger --epochs" in said()
    assert len(history(repyolo.train(resume=last, epochs=4, device="cpu"))) == 4
    with pytest.raises(UserError, match="--img-size cannot change"):
        repyolo.train(resume=last, img_size=128)
    with pytest.raises(UserError, match="Start from it with --weights"):
        repyolo.train(resume=last.with_name("best.pt"))

    last.write_bytes(last.read_bytes()[:9999])
    with pytest.raises(UserError, match=r"last\.pt: truncated.*--weights .*best\.pt"):
        repyolo.train(resume=last)
    assert len(history(run)) == 4


def test_two_ranks_keep_one_model_and_score_as_one_process(quick, shapes, best, tmp_path):
    """Started as YOLOv7's README does it."""
    (tmp_path / "keeping.py").write_text(KEEPING_WEIGHTS)
    options = quick | {"data": shapes, "cfg": "", "weights": best, "img_size": [160, 320], "batch_size": 16}
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.launch",
        "--nproc_per_node",
        "2",
        "--master_port",
        str(free_port()),
    ]
    subprocess.run([*launcher, tmp_path / "keeping.py", *arguments(options)], check=True, timeout=300)
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)

    (run,) = Path("runs/train").iterdir()
    last = run / "weights" / "last.pt"
    sharded = torch.load(last, weights_only=True)["training"]["progress"]["history"][-1]["ap"]
    assert sharded > 0
    assert sharded == repyolo.validate(weights=last, data=shapes, img_size=320, device="cpu")["models"][1]["ap"]
    assert len(history(repyolo.train(resume=True, epochs=3, device="cpu"))) == 3


def start_nodes(script, options):
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={node}", script, *options]
        )
        for node in (0, 1)
    ]


def test_two_nodes_resume_a_single_process_run_and_stop_together(quick, tmp_path):
    (tmp_path / "keeping.py").write_text(KEEPING_WEIGHTS)
    run, resume = repyolo.train(**quick), ["--resume", "--device", "cpu", "--epochs"]
    assert [node.wait(300) for node in start_nodes(tmp_path / "keeping.py", [*resume, "4"])] == [0, 0]
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)

    survivor, victim = start_nodes(ROOT / "train.py", [*resume, "2000"])
    try:
        wait_for(lambda: len(history(run)) > 4)
        for process in psutil.Process(victim.pid).children(recursive=True):
            process.kill()
        assert survivor.wait(60) != 0
    finally:
        for node in (survivor, victim):
            node.terminate()
            node.wait()


def test_several_devices_start_a_process_each(quick, monkeypatch):
    options = TrainOptions(
        **quick | {"data": str(quick["data"]), "cfg": str(quick["cfg"]), "project": "runs/train"}, freeze=[1, 2]
    )
    assert parse(TrainOptions, as_arguments(options)) == options
    assert len(history(launch(options, 2))) == 2

    launched = []
    monkeypatch.setattr("repyolo.training.job.launch", lambda options, processes: launched.append(processes))
    repyolo.train(**quick | {"device": "0,1,2"})
    assert launched == [3]


def test_sigterm_to_the_launcher_stops_every_rank(quick):
    options = quick | {"data": str(quick["data"]), "cfg": str(quick["cfg"]), "epochs": 2000, "project": "runs/train"}
    code = f"""
from repyolo import cli
from repyolo.training import job
job.gpu_numbers = lambda _: [0, 1]
cli.run("train", {arguments(options)!r})
"""
    with psutil.Popen([sys.executable, "-c", code]) as launcher:
        wait_for(Path("runs/train/exp/results.csv").exists)
        descendants = launcher.children(recursive=True)
        launcher.terminate()
        assert launcher.wait(60) == 143
    survivors = psutil.wait_procs(descendants, 1)[1]
    for process in survivors:
        process.kill()
    assert (len(descendants) >= 2, survivors) == (True, [])
