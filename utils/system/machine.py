"""What this computer has: cores, memory, devices and native number formats."""

import ctypes
import os
import platform
import shutil
import sys
from functools import cache
from typing import TYPE_CHECKING

import psutil

from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError

if TYPE_CHECKING:
    import torch

AVX512_VNNI = 23  # CV_CPU_AVX_512VNNI in OpenCV's cvdef.h
_NEEDS_CUDA = "This build of torch has no CUDA: install one that has, as pytorch.org/get-started describes."


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """For one network. Where torch is loaded its setting holds, so that runtimes that are compared get the same."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) else min(core_count(), psutil.cpu_count(logical=False) or 1)


def has_vnni() -> bool:
    import cv2

    return cv2.checkHardwareSupport(AVX512_VNNI)


def free_memory() -> int:
    return int(psutil.virtual_memory().available)


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, which must then zero it again for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**30)
        mallopt(trim_threshold, 2**31 - 1)


def gpu_numbers(text: str) -> list[int]:
    """`0,1` or `cuda:0` as numbers; empty for any other device."""
    parts = text.lower().replace("cuda:", "").replace("cuda", "0").replace(" ", "").split(",")
    return [int(part) for part in parts] if all(part.isdigit() for part in parts) else []


def select_device(text: str = "", local_rank: int = 0) -> "torch.device":
    """`cpu`, `mps`, or CUDA numbers, of which each rank takes one. Empty means a GPU where there is one."""
    import torch

    if text.lower() == "cpu":
        return torch.device("cpu")
    if not (text or torch.cuda.is_available()):
        if torch.version.cuda is None:
            _mention_idle_card()
        return torch.device("mps" if "WORLD_SIZE" not in os.environ and _has_apple_gpu() else "cpu")
    if text.lower() == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("--device mps: this computer or this build of torch has no Apple GPU. Use --device cpu.")
        return torch.device("mps")
    count = torch.cuda.device_count()
    numbers = gpu_numbers(text) if text else list(range(count))
    if not numbers:
        raise UserError(f"--device {text}: expected cpu, mps, or GPU numbers such as 0 or 0,1.")
    if max(numbers) >= count or local_rank >= len(numbers):
        remedy = "Use --device cpu or a lower number." if count or torch.version.cuda else _NEEDS_CUDA
        raise UserError(f"--device {text}: torch sees {count} CUDA devices. {remedy}")
    return torch.device("cuda", numbers[local_rank])


@cache
def _mention_idle_card() -> None:
    if shutil.which("nvidia-smi"):
        log.warning(f"This computer has NVIDIA's driver, but the CPU is being used. {_NEEDS_CUDA}")


def _has_apple_gpu() -> bool:
    """Intel Macs have MPS too, where it is slow; and so do virtual ones, where it has no memory."""
    import torch

    if not (platform.machine() == "arm64" and torch.backends.mps.is_available()):
        return False
    try:
        return bool(torch.ones(2**20, device="mps").all())
    except RuntimeError:
        return False


def memory_format(device: "torch.device") -> "torch.memory_format":
    """On MPS, many releases of torch give BatchNorm wrong gradients for channels-last maps (pytorch#175189)."""
    import torch

    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def native_half(device: "torch.device") -> "torch.dtype | None":
    """The 16-bit type that the device computes in hardware, if any. Emulated, it is slower than float32."""
    import torch

    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        is_gtx_16 = "GTX 16" in torch.cuda.get_device_name(device)  # reports 7.5 but has no tensor cores
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 and not is_gtx_16 else None
    return torch.bfloat16 if device.type == "cpu" and torch.backends.mkldnn.is_available() and _has_bf16() else None


def _has_bf16() -> bool:
    import torch

    if public := getattr(torch.cpu, "get_capabilities", None):
        return bool(public().get("avx512_bf16"))
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def synchronize(device: "torch.device") -> None:
    import torch

    if device.type != "cpu":
        torch.accelerator.synchronize(device if device.type == "cuda" else None)
