"""A GPU that computes on the CPU, refuses to mix devices as CUDA does, and counts launches and waits by line.

It takes torch's one spare device for good, so it needs a process of its own.
"""

import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.sim.get_amp_supported_dtype = lambda: [torch.float16]
torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor would reach the device behind the mode's back
DEVICE = torch.device("sim", 0)

aten, COMPOSITE = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host must know their result, or its size.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
WAITING |= {aten.allclose, aten._unique2, aten.unique_dim, aten.bincount, aten.repeat_interleave}
FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copied, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copied


class Simulation(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


launches, waits = Counter(), Counter()


def run(func, args, kwargs):
    op, given = func.overloadpacket, tree_leaves((args, kwargs))
    on_device = [one for one in given if isinstance(one, OnDevice)]
    target = next((one for one in given if isinstance(one, torch.device)), None)
    if not on_device and (target is None or target.type != DEVICE.type):
        return func(*args, **kwargs)
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE):  # inference mode hands these over whole
        with Simulation():
            return func._op_dk(COMPOSITE, *args, **kwargs)

    on_host = [one for one in given if isinstance(one, torch.Tensor) and not isinstance(one, OnDevice)]
    is_host_index = op in INDEXING and isinstance(args[0], OnDevice)
    if any(one.dim() for one in on_host) and op not in COPIES and not is_host_index:
        raise RuntimeError(f"{func}: expected all tensors to be on the same device")
    leaves = target is not None and target.type != DEVICE.type
    crosses = op in COPIES and (leaves or on_host) and not (kwargs.get("non_blocking") or args[2:] == (True,))
    masked = op in INDEXING and any(one is not None and one.dtype == torch.bool for one in args[1])
    if crosses or masked or op in WAITING or (is_host_index and any(one.dim() for one in on_host)):
        waits[_line()] += 1
    if not func.is_view and op not in FREE:
        launches[_line()] += 1

    def unwrapped(one):
        return one.on_cpu if isinstance(one, OnDevice) else torch.device("cpu") if one is target is not None else one

    result = func(*tree_map(unwrapped, args), **tree_map(unwrapped, kwargs))
    if leaves or result is None or (op is aten.copy_ and not isinstance(args[0], OnDevice)):
        return result
    wrapped = tree_map(lambda one: OnDevice(one) if isinstance(one, torch.Tensor) else one, result)
    return return_and_correct_aliasing(func, args, kwargs, wrapped) if func._schema.is_mutable else wrapped


def _line():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("repyolo."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "the backward pass"
