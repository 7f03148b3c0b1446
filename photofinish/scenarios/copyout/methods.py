"""The ways to copy out. `flat` and each output have a row for each rank."""

from collections.abc import Callable

import torch
from torch import Tensor

Method = Callable[[], object]


def method_for(name: str, flat: Tensor, outputs: list[Tensor]) -> Method:
    """Views are made in each call, since FSDP gathers into a new buffer every time."""
    sizes = [each.shape[1] for each in outputs]

    def per_parameter() -> None:
        for output, gathered in zip(outputs, flat.split(sizes, 1), strict=True):
            output.copy_(gathered)

    def split_cat() -> None:
        pieces = flat.view(-1).split(sizes * len(flat))
        for place, output in enumerate(outputs):
            torch.cat(pieces[place :: len(outputs)], out=output.view(-1))

    def foreach() -> None:
        by_rank = zip(*(each.unbind() for each in outputs), strict=True)
        targets = [piece for pieces in by_rank for piece in pieces]
        torch._foreach_copy_(targets, flat.view(-1).split(sizes * len(flat)))

    if name == "triton":
        from photofinish.scenarios.copyout.kernel import OneLaunch

        launch = OneLaunch()
        return lambda: launch(flat, outputs)
    return {
        "plain-copy": lambda: outputs[0].copy_(flat),
        "per-parameter": per_parameter,
        "split-cat": split_cat,
        "foreach": foreach,
        "fused": lambda: torch.split_with_sizes_copy(flat, sizes, dim=1, out=outputs),
    }[name]
