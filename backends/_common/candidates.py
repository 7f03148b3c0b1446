"""Matches the inputs and outputs of a user's own artifact to those of the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from photofinish import Target, Unavailable

# This is the order of BERT's arguments, in which files list these inputs unless they name them.
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# A file may take this input although the model does not. It is all zeros for a single text.
ZEROS = "token_type_ids"


def match_inputs(theirs: Sequence[str], target: Target) -> list[str | None]:
    """Name the model's input that feeds each of the file's, by name or else by position.

    An input that gets zeros has None.
    """
    ours = list(target.example)
    if set(theirs) <= {*ours, ZEROS}:
        return [name if name in ours else None for name in theirs]
    if set(ours) <= set(TOKEN_INPUTS):
        ours.sort(key=TOKEN_INPUTS.index)
    if len(theirs) > len(ours):
        raise Unavailable(
            f"it takes {', '.join(theirs)}, and the model has only {', '.join(ours)}; export it "
            "with the model's inputs"
        )
    return list(ours[: len(theirs)])


def check_shape(name: str, shape: Sequence[object], source: str | None, target: Target) -> None:
    """Refuse an input whose fixed sizes, which are the integers in `shape`, do not fit the row."""
    given = target.example[source] if source else next(iter(target.example.values()))
    sizes = [
        own if isinstance(own, int) else size for own, size in zip(shape, given.shape, strict=False)
    ]
    if len(shape) == given.dim() and sizes == list(given.shape):
        return
    spelled = [str(each) if isinstance(each, int) else "any" for each in shape]
    if len(shape) != given.dim():
        cure = "export it with the model's inputs"
    elif sizes[0] != len(given):
        cure = f"give --batch-sizes {sizes[0]}"
    else:
        cure = f"give --input-shape {','.join(map(str, sizes[1:]))}"
    raise Unavailable(
        f"its {name} has the shape {'×'.join(spelled)}, and this row's is "
        f"{'×'.join(map(str, given.shape))}; {cure}"
    )


def match_outputs(
    names: Sequence[str], shapes: Sequence[Sequence[object]], module: Any
) -> tuple[list[int], nn.Module | None]:
    """Choose the file's outputs that stand for those of `module`, by name or else by position.

    If the file holds only the encoder of a model that pools, also return that pooling.
    """
    ours = list(module.output_names)
    if ours and set(ours) <= set(names):
        return [list(names).index(name) for name in ours], None
    if hasattr(module.model, "pool") and hasattr(module.model, "encoder"):
        pooled = [i for i, e in enumerate(shapes) if len(e) == 2 and "pooler" not in names[i]]
        # An unnamed second output is an encoder's own pooler, and not the model's embedding.
        if pooled and (pooled[0] == 0 or "embedding" in names[pooled[0]]):
            return pooled[:1], None
        return [0], Pooling(module.model).eval()
    return list(range(min(len(ours) or len(shapes), len(shapes)))), None


class Pooling(nn.Module):
    """All that follows a model's encoder."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        del model.encoder
        self.model = model

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model.pool(states.float(), mask)
