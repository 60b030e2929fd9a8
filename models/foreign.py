"""Layers that this package did not write: users' blocks and timm's backbones. All is learnt by running them."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from repyolo.models.common import BatchNorm2d, Conv, RepConv, fold_batch_norm, with_weights

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, BatchNorm2d)
_LINEAR_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)
_LINEAR_FUNCTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear")
_SELF_FOLDING = ("reparameterize", "switch_to_deploy", "fuse")
_ONLY_DESCRIBE = ("__get__", "dim", "size", "numel", "is_contiguous", "stride", "__len__")


@dataclass
class Study:
    """What was learnt of a block, kept on it. Names are of modules inside it."""

    input_channels: list[int]
    output_channels: list[int]
    takes_channels_last: bool = True  # code that calls `view` may not
    pairs: list[tuple[str, str]] = field(default_factory=list)  # a layer, and the BatchNorm that alone reads it
    self_folding: list[str] = field(default_factory=list)  # that have not folded yet


def study_of(module: nn.Module) -> Study | None:
    return vars(module).get("_study")


def foreign_blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module, Study]]:
    return ((name, module, found) for name, module in model.named_modules() if (found := study_of(module)))


def is_standard(module: nn.Module) -> bool:
    """Whether it is one of our foldable blocks, and not a subclass that wires their parts differently."""
    return type(module).forward in (Conv.forward, RepConv.forward)


@torch.no_grad()
def study(block: nn.Module, maps: Sequence[Tensor]) -> list[Tensor]:
    """Run the block on these inputs, keep a `Study` on it, and return its outputs."""
    was_training = block.training
    outputs = _run(block.eval(), maps)
    found = Study([x.shape[1] for x in maps], [y.shape[1] for y in outputs])
    found.self_folding = list(_self_folding(block, ""))
    if found.self_folding and not _folds_itself_soundly(block, found.self_folding, maps, outputs):
        found.self_folding = []
    inside_those = tuple(f"{name}." if name else "" for name in found.self_folding)
    found.pairs = [pair for pair in _pairs(block, maps) if not pair[1].startswith(inside_those)]
    try:
        other = copy.deepcopy(block).to(memory_format=torch.channels_last)
        _run(other, [x.contiguous(memory_format=torch.channels_last) for x in maps])
    except RuntimeError:
        found.takes_channels_last = False
        block.register_forward_pre_hook(_contiguous)
    vars(block.train(was_training))["_study"] = found
    return outputs


def _contiguous(_: nn.Module, inputs: tuple[Any]) -> Any:
    (maps,) = inputs
    return (maps.contiguous() if isinstance(maps, Tensor) else [x.contiguous() for x in maps],)


def _run(block: nn.Module, maps: Sequence[Tensor]) -> list[Tensor]:
    copies = [x.clone() for x in maps]
    result = block(copies[0] if len(copies) == 1 else copies)
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if not outputs or not all(isinstance(y, Tensor) and y.dim() == 4 for y in outputs):
        raise ValueError("it must return a batch x channels x height x width map, or a list of them")
    return outputs


class _Uses(TorchFunctionMode):
    """Counts the operations that read each tensor, and notes the convolutions and BatchNorms among them."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: Counter[int] = Counter()
        self.kernel_of: dict[int, int] = {}  # for each convolution's output
        self.normalised: list[tuple[Tensor, int]] = []  # each BatchNorm's input, and its running mean
        self._alive: list[Any] = []  # so that no id is used again

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name not in _ONLY_DESCRIBE or isinstance(result, Tensor):
            self.reads.update(map(id, _tensors([args, list((kwargs or {}).values())])))
        self._alive += [args, result]
        if name in _LINEAR_FUNCTIONS and len(args) > 1 and (name != "linear" or result.dim() == 2):
            self.kernel_of[id(result)] = id(args[1])
        elif name == "batch_norm" and len(args) > 1:
            self.normalised.append((args[0], id(args[1])))
        return result


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for one in value for tensor in _tensors(one)]
    return [value] if isinstance(value, Tensor) else []


def _pairs(block: nn.Module, maps: Sequence[Tensor]) -> list[tuple[str, str]]:
    """Each convolution that feeds only one BatchNorm, which reads nothing else."""
    standard = tuple(f"{name}." if name else "" for name, module in block.named_modules() if is_standard(module))
    modules = {name: module for name, module in block.named_modules() if name and not name.startswith(standard)}
    layers = {id(module.weight): name for name, module in modules.items() if _is_linear(module)}
    norms = {id(module.running_mean): name for name, module in modules.items() if _is_plain_norm(module)}
    returned: list[Tensor] = []
    with ExitStack() as hooks:
        for name in layers.values():
            hooks.enter_context(modules[name].register_forward_hook(lambda _, __, output: returned.append(output)))
        with _Uses() as uses:
            uses.reads.update(map(id, _run(block, maps)))

    by_their_modules, calls = set(map(id, returned)), Counter[tuple[str, str]]()
    for x, mean in uses.normalised:
        layer = layers.get(uses.kernel_of.get(id(x), 0))
        if layer and mean in norms and uses.reads[id(x)] == 1 and id(x) in by_their_modules:
            calls[layer, norms[mean]] += 1
    return [
        pair
        for pair, count in calls.items()
        if all(uses.reads[id(one)] == count for name in pair for one in _own_numbers(modules[name]))
    ]


def _own_numbers(module: nn.Module) -> list[Tensor]:
    return [one for one in (*module.parameters(False), *module.buffers(False)) if one.is_floating_point()]


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, _LINEAR_LAYERS) and not (isinstance(module, nn.ConvTranspose2d) and module.groups > 1)


def _has_activation(norm: nn.Module) -> bool:
    return type(norm).__module__.startswith("timm.") and type(norm).__name__ == "BatchNormAct2d"


def _is_plain_norm(module: nn.Module) -> bool:
    return (type(module) in NORMS or _has_activation(module)) and module.running_mean is not None


def _replace(block: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Wherever it is held: a block may keep one module under two names."""
    for parent in list(block.modules()):
        for name, child in parent._modules.items():
            if child is old:
                setattr(parent, name, new.train(old.training))


@dataclass
class Pair:
    """A convolution and its BatchNorm inside a foreign block, which can be folded."""

    block: nn.Module
    names: tuple[str, str]

    def tensor_names(self) -> list[str]:
        return [f"{self.names[1]}.running_mean"]

    def fuse(self) -> None:
        layer, norm = (self.block.get_submodule(name) for name in self.names)
        own, own_bias = layer.get_parameter("weight"), layer._parameters.get("bias")
        is_transposed = isinstance(layer, nn.ConvTranspose2d)  # whose kernel has its outputs second
        weight, bias = fold_batch_norm(own.transpose(0, 1) if is_transposed else own, own_bias, norm)
        _replace(self.block, layer, with_weights(layer, weight.transpose(0, 1) if is_transposed else weight, bias))
        _replace(self.block, norm, norm.get_submodule("act") if _has_activation(norm) else nn.Identity())
        vars(self.block)["_study"].pairs.remove(self.names)


def _self_folding(module: nn.Module, name: str) -> Iterator[str]:
    """The outermost modules that have a method to re-parameterise themselves, as MobileOne's and RepViT's do."""
    if is_standard(module):
        return
    if _folding_method(module):
        yield name
    else:
        for own, child in module.named_children():
            yield from _self_folding(child, f"{name}.{own}".lstrip("."))


def _folding_method(module: nn.Module) -> Callable[[], Any] | None:
    return next((getattr(module, name) for name in _SELF_FOLDING if callable(getattr(type(module), name, None))), None)


class _InFloat64(TorchFunctionMode):
    """Such methods make new layers, which would be float32, and round the result before we can."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones) and kwargs.get("dtype") is None:
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)


def _fold_itself(block: nn.Module, name: str) -> None:
    module = block.get_submodule(name)
    like, was_training = next(module.parameters(), torch.zeros(())).detach(), module.training
    method = _folding_method(module.cpu().double().eval())
    assert method
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _InFloat64():
        result = method()
    folded = result if name and isinstance(result, nn.Module) else module
    folded.to(like.device, like.dtype).requires_grad_(next(block.parameters()).requires_grad).train(was_training)
    _replace(block, module, folded)


def _folds_itself_soundly(block: nn.Module, names: list[str], maps: Sequence[Tensor], outputs: list[Tensor]) -> bool:
    """A method of that name may do something else. It must keep the output, and show in the tensors' names."""
    trial = copy.deepcopy(block)
    try:
        for name in names:
            _fold_itself(trial, name)
        results = zip(_run(trial, maps), outputs, strict=True)
        keeps_output = all((new - old).abs().max() <= 1e-2 * old.abs().max() + 1e-6 for new, old in results)
    except Exception:  # it is the user's code
        return False
    return keeps_output and not block.state_dict().keys() <= trial.state_dict().keys()


@dataclass
class SelfFolding:
    """A foreign block's modules that re-parameterise themselves."""

    block: nn.Module

    def tensor_names(self) -> list[str]:
        inside = tuple(f"{name}." if name else "" for name in vars(self.block)["_study"].self_folding)
        return [name for name in self.block.state_dict() if name.startswith(inside)]

    def fuse(self) -> None:
        names = vars(self.block)["_study"].self_folding
        while names:
            _fold_itself(self.block, names.pop())
