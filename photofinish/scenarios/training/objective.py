"""Chooses the loss and the optimizer: the defaults, or those that the user names or gives."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from photofinish.errors import InputError, Unavailable
from photofinish.loading.modules import tensors_in
from photofinish.loading.user_files import is_function, load_function

Loss = Callable[[Any, Any], Tensor]
MakeOptimizer = Callable[..., torch.optim.Optimizer]
OPTIMIZER, LEARNING_RATE, MOMENTUM = "adamw", 1e-4, 0.9
# These are the base class, and optimizers that need a closure, sparse gradients or only matrices.
UNSUITED = ("Optimizer", "LBFGS", "SparseAdam", "Muon")


def loss_for(given: Any, classifies: bool | None) -> Loss:
    """Returns the loss function.

    A loss from PyTorch gets the first output tensor, and any other loss gets all the outputs.
    """
    if given is None:
        return functools.partial(_default_loss, classifies=classifies)
    if isinstance(given, str) and is_function(given):
        given = load_function(given, "takes the outputs and the targets")
    elif isinstance(given, str):
        if given.lower() not in NAMED:
            raise InputError(f"there is no loss {given!r}; give {', '.join(NAMED)} or file.py:name")
        return functools.partial(_of_first, NAMED[given.lower()])
    given = given() if isinstance(given, type) else given
    if not callable(given):
        raise InputError(f"the loss is {type(given).__name__}; give a function or a loss module")
    from_torch = getattr(given, "__module__", "") in ("torch.nn.modules.loss", functional.__name__)
    return functools.partial(_of_first, given) if from_torch else given


def optimizer_for(given: Any, learning_rate: float | None) -> MakeOptimizer:
    """Returns a function that makes the optimizer.

    From an existing optimizer, it takes the class and the default settings.
    """
    rate: dict[str, Any] = {} if learning_rate is None else {"lr": learning_rate}
    if isinstance(given, torch.optim.Optimizer):
        takes = inspect.signature(type(given)).parameters
        settings: dict[str, Any] = {
            key: value for key, value in given.defaults.items() if key in takes
        }
        return functools.partial(type(given), **settings | rate)
    if isinstance(given, str) and is_function(given):
        given = load_function(given, "takes the parameters and returns an optimizer")
    elif isinstance(given, str):
        kinds = {
            name.lower(): kind
            for name, kind in vars(torch.optim).items()
            if isinstance(kind, type) and name not in UNSUITED
        }
        if given.lower() not in kinds:
            raise InputError(
                f"there is no optimizer {given!r}; give file.py:name or one of {', '.join(kinds)}"
            )
        momentum = {"momentum": MOMENTUM} if given.lower() == "sgd" else {}
        return functools.partial(kinds[given.lower()], **{"lr": LEARNING_RATE} | momentum | rate)
    if not callable(given):
        raise InputError(f"the optimizer is {type(given).__name__}; give its name, class or maker")
    return functools.partial(given, **rate)


def make_optimizer(
    make: MakeOptimizer, parameters: Iterable[nn.Parameter], fused: bool
) -> torch.optim.Optimizer:
    if fused and "fused" not in inspect.signature(make).parameters:
        raise Unavailable("this optimizer takes no `fused` argument")
    return make(
        [each for each in parameters if each.requires_grad], **{"fused": True} if fused else {}
    )


def title(given: Any) -> str:
    """Returns the name that rows show for a loss or an optimizer."""
    given = getattr(given, "func", given)
    if isinstance(given, str):
        return given if is_function(given) else given.lower()
    return getattr(given, "__name__", type(given).__name__)


def _default_loss(outputs: Any, targets: Any, classifies: bool | None) -> Tensor:
    """Returns the model's own loss if it has one, or else one that suits outputs and targets."""
    if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
        return outputs["loss"]
    if not (first := _first(outputs)).dim():
        return first
    if targets is None:
        scores = classifies is not False and first.dim() == 2 and first.shape[1] > 1
    else:
        scores = not targets.is_floating_point()
    return (_cross_entropy if scores else _mse)(first, targets)


def _cross_entropy(scores: Tensor, targets: Tensor | None) -> Tensor:
    """Computes cross-entropy. Without targets, the examples take the classes in turn."""
    scores = scores[:, None] if scores.dim() == 1 else scores
    if targets is None:
        scores = scores.flatten(0, -2)
        targets = torch.arange(len(scores), device=scores.device) % max(scores.shape[1], 2)
    if scores.shape[1] == 1:
        wanted = targets.reshape(scores.shape).float()
        return functional.binary_cross_entropy_with_logits(scores.float(), wanted)
    if scores.dim() == 3 and scores.shape[:2] == targets.shape:
        scores, targets = scores.flatten(0, 1), targets.flatten()
    return functional.cross_entropy(
        scores, targets if targets.is_floating_point() else targets.long()
    )


def _mse(values: Tensor, targets: Tensor | None) -> Tensor:
    if targets is None:
        return functional.mse_loss(values, values.new_ones(()).expand_as(values))
    return functional.mse_loss(values, targets.reshape(values.shape).to(values.dtype))


def _of_first(loss: Loss, outputs: Any, targets: Any) -> Tensor:
    if targets is None and loss not in NAMED.values():
        raise ValueError("this loss needs targets; give labels, or data that has them")
    return loss(_first(outputs), targets)


def _first(outputs: Any) -> Tensor:
    for _, tensor in tensors_in(outputs):
        if tensor.is_floating_point():
            return tensor
    raise ValueError("the model gives no floating-point output to take a loss of")


NAMED: dict[str, Loss] = {"cross-entropy": _cross_entropy, "mse": _mse}
