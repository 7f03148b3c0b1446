"""Rounds weights to 4 bits in groups, by GPTQ (Frantar et al., 2022) or to the nearest level.

A weight is `(level - 8) * scale + centre`, with a level from 0 to 15. Each group of an output's
weights has its own scale and centre, in bfloat16.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MAX_LEVEL, MIDDLE = 15, 8
# This share of the Hessian's mean diagonal is added to it, since a short text leaves it singular.
DAMPING = 0.05
# A group's range may be narrowed to these shares, which clips its largest weights.
RANGE_SHARES = (1, 0.95, 0.9, 0.85, 0.8, 0.75)
BLOCK = 128


def hessian_of(batches: Iterable[Tensor]) -> Tensor | None:
    """Sum the products of a layer's inputs with each other, or return None if there are none."""
    total = None
    for rows in map(Tensor.float, batches):
        total = rows.T @ rows if total is None else total.addmm_(rows.T, rows)
    return total if total is not None and total.isfinite().all() and total.any() else None


def quantize(weight: Tensor, group: int, hessian: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return each weight's level, and the scales and centres by output and group."""
    grouped = weight.unflatten(1, (-1, group))
    if hessian is None:
        scales, centres = _grid(grouped, 1)
        levels = _levels(grouped, scales, centres).flatten(1)
    else:
        scales, centres = _best_grid(grouped, hessian.diagonal().view(-1, group))
        levels = _compensated(weight, hessian, scales[..., 0], centres[..., 0])
    return levels.to(torch.uint8), scales[..., 0], centres[..., 0]


def _grid(grouped: Tensor, share: float) -> tuple[Tensor, Tensor]:
    low, high = grouped.aminmax(dim=2, keepdim=True)
    scales = (share * (high - low) / MAX_LEVEL).clamp(min=1e-12).bfloat16().float()
    return scales, ((low + high + scales) / 2).bfloat16().float()


def _levels(weight: Tensor, scales: Tensor, centres: Tensor) -> Tensor:
    return ((weight - centres) / scales).add_(MIDDLE).round_().clamp_(0, MAX_LEVEL)


def _rounding_error(weight: Tensor, levels: Tensor, scales: Tensor, centres: Tensor) -> Tensor:
    return weight - torch.addcmul(centres, levels - MIDDLE, scales)


def _best_grid(grouped: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Choose each group's range by its rounding errors, weighted by the squares of the inputs."""
    grids, losses = [_grid(grouped, share) for share in RANGE_SHARES], []
    for grid in grids:
        errors = _rounding_error(grouped, _levels(grouped, *grid), *grid)
        losses.append((errors.square_() * importance).sum(2, keepdim=True))
    best = torch.stack(losses).argmin(0, keepdim=True)
    scales, centres = (torch.stack(each).gather(0, best)[0] for each in zip(*grids, strict=True))
    return scales, centres


def _compensated(weight: Tensor, hessian: Tensor, scales: Tensor, centres: Tensor) -> Tensor:
    """Round input by input, largest first, and let the later weights make up for each error."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    damped = hessian[order][:, order].double()
    damped.diagonal().add_(DAMPING * damped.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    spread = torch.linalg.cholesky(inverse, upper=True).float()
    spread /= spread.diagonal()[:, None].clone()
    groups = (order // (weight.shape[1] // scales.shape[1])).tolist()
    remaining, scales, centres = weight.T[order], scales.T.contiguous(), centres.T.contiguous()
    levels = torch.empty_like(remaining)
    for start in range(0, len(order), BLOCK):
        stop, errors = min(start + BLOCK, len(order)), []
        for at in range(start, stop):
            grid = scales[groups[at]], centres[groups[at]]
            levels[at] = _levels(remaining[at], *grid)
            errors.append(_rounding_error(remaining[at], levels[at], *grid))
            remaining[at + 1 : stop].addr_(spread[at, at + 1 : stop], errors[-1], alpha=-1)
        remaining[stop:].addmm_(spread[start:stop, stop:].T, torch.stack(errors), alpha=-1)
    return levels[order.argsort()].T.contiguous()
