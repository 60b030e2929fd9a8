"""The widths of a pruned model, as plain data for its cfg."""

from torch import nn

from repyolo.models.common import BatchNorm
from repyolo.models.foreign import foreign_blocks
from repyolo.models.heads import Detect, Implicit

Widths = dict[str, list[int]]  # by module: channels in, and channels out where the classes do not decide them


def measure_widths(layers: nn.ModuleList) -> Widths:
    """Foreign blocks are never pruned, so they have no entries."""
    widths, foreign = {}, tuple(f"{name}." for name, _, _ in foreign_blocks(layers))
    for name, module in layers[:-1].named_modules():
        if f"{name}.".startswith(foreign):
            continue
        if isinstance(module, nn.Conv2d):
            widths[name] = [module.in_channels, module.out_channels]
        elif isinstance(module, BatchNorm):
            widths[name] = [module.num_features]
    head = layers[-1]
    assert isinstance(head, Detect)
    for name, module in head.named_modules(prefix=str(len(layers) - 1)):
        if isinstance(module, nn.Conv2d):
            widths[name] = [module.in_channels]
        elif isinstance(module, Implicit) and module in head.ia:
            widths[name] = [module.implicit.shape[1]]
    return widths


def apply_widths(layers: nn.ModuleList, widths: Widths) -> None:
    """Cut freshly built layers down to size."""
    for name, module in layers.named_modules():
        if name not in widths:
            continue
        inputs, outputs = widths[name][0], widths[name][-1]
        if isinstance(module, nn.Conv2d):
            outputs = outputs if len(widths[name]) == 2 else module.out_channels
            module.groups = inputs if module.groups == module.in_channels else module.groups  # depthwise stays so
            module.in_channels, module.out_channels = inputs, outputs
            _cut(module, outputs, inputs // module.groups)
        elif isinstance(module, BatchNorm):
            module.num_features = outputs
            _cut(module, outputs)
        else:
            _cut(module, 1, inputs)


def _cut(module: nn.Module, *sizes: int) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data[tuple(slice(size) for size in sizes[: tensor.dim()])].clone()
