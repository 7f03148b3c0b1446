"""Hide the labels, judge good and damaged rows without them, and compare with what the labels say.

No row that loses more than the F1 limit on the labels may pass without them. Three rules are held
to that: the agreement limit, which photofinish uses, and the F1 limit on the estimated loss or on
the upper end of its interval.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from benchmarks.harness import finish, planned
from photofinish.quality.check import judge
from photofinish.quality.metrics.f1 import macro_f1
from photofinish.request import BASELINE, Request
from photofinish.results import ranking
from photofinish.results.schema import Interval, Limits, Quality, Row
from photofinish.runs.server import start_server
from photofinish.scenarios.inference import workload
from photofinish.scenarios.inference.specs import RowSpec

BATCH_SIZE = 16
TOKENS = 32
BIAS_NOISE = (2, 5, 10, 20, 50, 100)
SPLITS = {"halves": 2, "quarters": 4}
# Any rule stops a row that loses this much F1, so such a row is not judged again on subsamples.
RUINED = 0.1
# Reports print a loss to four decimals.
PRINTED = 5e-5
CNN_VARIANTS = (BASELINE, "eager-bf16", "onnx-int8", "openvino-int8")
TEXT_VARIANTS = (BASELINE, "eager-bf16", "onnx-int8", "dynamic-int8")
MODELS = {
    "ResNet18": "timm/resnet18.a1_in1k",
    "ResNet50": "timm/resnet50.a1_in1k",
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
# A damage takes a layer's weights, with a row for each output channel.
Damage = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Trial:
    """A row's `loss` of F1 on the labels, and what photofinish makes of the row without them."""

    loss: float
    quality: Quality
    called_sound: bool

    @property
    def estimate(self) -> Interval:
        assert self.quality.estimated_loss
        return self.quality.estimated_loss


def within_limit(loss: float) -> bool:
    return loss <= Limits.max_f1_drop + ranking.ROUNDING


RULES: dict[str, Callable[[Trial], bool]] = {
    "agreement": lambda trial: trial.called_sound,
    "estimate": lambda trial: within_limit(trial.estimate.value),
    "upper end": lambda trial: within_limit(trial.estimate.high),
}


def rounded(weight: torch.Tensor, bits: int) -> torch.Tensor:
    step = weight.abs().amax(1, keepdim=True).clamp_min(1e-12) / (2 ** (bits - 1) - 1)
    return (weight / step).round() * step


def noisy(weight: torch.Tensor, share: float) -> torch.Tensor:
    return weight * (1 + share * torch.randn_like(weight))


def pruned(weight: torch.Tensor, share: float) -> torch.Tensor:
    return weight * (weight.abs() > weight.abs().quantile(share, dim=1, keepdim=True))


def damages(bits: list[int], noise: list[int], pruning: list[int]) -> dict[str, Damage]:
    return {
        **{f"{n}-bit weights": functools.partial(rounded, bits=n) for n in bits},
        **{f"{n}% noise": functools.partial(noisy, share=n / 100) for n in noise},
        **{f"{n}% pruned": functools.partial(pruned, share=n / 100) for n in pruning},
    }


# DistilBERT bears far more damage than the ResNets do.
CNN_DAMAGES = damages(bits=[8, 7, 6, 4], noise=[2], pruning=[10])
TEXT_DAMAGES = damages(bits=[6, 4, 3, 2], noise=[10, 30], pruning=[50])


def variant_scores(spec: RowSpec) -> Iterator[np.ndarray]:
    with workload.open_workload(spec, workload.build(spec).artifact) as running:
        for index in range(running.scored_batches):
            running.stage([index])
            running.step()
            yield running.outputs()[0].copy()


@torch.no_grad()
def damaged_scores(spec: RowSpec, damage: Damage) -> Iterator[np.ndarray]:
    """Damage every convolution and linear layer, and run the model in BF16, which is quicker."""
    torch.manual_seed(0)
    module = torch.load(spec.prepared.module_file, weights_only=False)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.copy_(damage(layer.weight.flatten(1)).view_as(layer.weight))
    module.to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        for start in range(0, spec.prepared.scored, BATCH_SIZE):
            batch = workload.read_batch(spec.prepared.inputs, start, BATCH_SIZE)
            yield module(*batch.values())[0].float().numpy()


def stored_outputs(
    request: Request, damaged: dict[str, Damage], folder: Path
) -> dict[str, np.ndarray]:
    """Return the labels and each row's scores, computing only those that `folder` lacks."""
    files = {name: folder / f"{name}.npy" for name in ("labels", *request.backends, *damaged)}
    if not all(file.exists() for file in files.values()):
        folder.mkdir(parents=True, exist_ok=True)
        with start_server() as server, planned(server, request) as jobs:
            specs = {job.row.backend: job.build.args[0] for job in jobs}
            prepared = specs[BASELINE].prepared
            np.save(files["labels"], prepared.labels)
            for name in (name for name, file in files.items() if not file.exists()):
                print(f"Scoring {name} of {prepared.name}.", flush=True)
                if name in specs:
                    batches = variant_scores(specs[name])
                else:
                    batches = damaged_scores(specs[BASELINE], damaged[name])
                np.save(files[name], np.concatenate(list(batches))[: prepared.scored])
    return {name: np.load(file) for name, file in files.items()}


def request_for(model: str, photos: str, reviews: str) -> Request:
    reads_text = model == "DistilBERT"
    return Request(
        models=(MODELS[model],),
        data=reviews if reads_text else photos,
        input_shape=(TOKENS,) if reads_text else None,
        backends=TEXT_VARIANTS if reads_text else CNN_VARIANTS,
        batch_sizes=(BATCH_SIZE,),
        devices=("cpu",),
        examples="all",
    )


def with_noisy_biases(scores: np.ndarray) -> dict[str, np.ndarray]:
    """Add noise to the last layer's bias, in shares of the scores' spread. This needs no pass."""
    generator = np.random.default_rng(0)
    return {
        f"{n}% bias noise": scores + generator.normal(0, scores.std() * n / 100, scores.shape[1])
        for n in BIAS_NOISE
    }


def judged(scores: np.ndarray, baseline: np.ndarray, labels: np.ndarray) -> Trial:
    """Judge a row without its labels.

    As for a pruned row, the output check compares the row with itself, so only the limits stop it.
    """
    quality, _ = judge(
        [scores], [baseline], [scores], scored=len(labels), labels=None, arithmetic="int8"
    )
    names = dict.fromkeys(("id", "baseline_id", "machine", "model", "backend"), "")
    row = Row(
        **names, scenario="inference", device="cpu", batch_size=1, status="ok", quality=quality
    )
    old, new = (macro_f1(labels, each.argmax(1)) for each in (baseline, scores))
    return Trial(old - new, quality, ranking.state_of(row, Limits()) == "sound")


def subsamples(count: int, parts: int, seeds: int) -> Iterator[np.ndarray]:
    for seed in range(seeds):
        yield from np.array_split(np.random.default_rng(seed).permutation(count), parts)


def row_line(model: str, name: str, trial: Trial) -> list[str]:
    estimate = trial.estimate
    return [
        model,
        name,
        f"{trial.loss:.4f}",
        f"{trial.quality.agreement:.1%}",
        f"{estimate.value:.4f} ({estimate.low:.4f} to {estimate.high:.4f})",
        ", ".join(rule for rule, passes in RULES.items() if passes(trial)),
    ]


def rule_lines(examples: str, trials: Sequence[Trial]) -> Iterator[list[object]]:
    sound = [each for each in trials if within_limit(each.loss)]
    unsound = [each for each in trials if not within_limit(each.loss)]
    for rule, passes in RULES.items():
        passed = [each.loss for each in unsound if passes(each)]
        yield [
            examples,
            rule,
            f"{sum(map(passes, sound))} of {len(sound)}",
            f"{len(passed)} of {len(unsound)}",
            f"{max(passed):.4f}" if passed else "",
            not passed,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder that holds a folder for each ImageNet class")
    parser.add_argument("reviews", help="a table of sentences with their sentiment")
    parser.add_argument("outputs", type=Path, help="a folder that keeps the rows' outputs")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=5, help="how often the examples are split")
    args = parser.parse_args()
    trials: dict[str, list[Trial]] = {examples: [] for examples in ("all", *SPLITS)}
    lines = []
    for model in args.models:
        damaged = TEXT_DAMAGES if model == "DistilBERT" else CNN_DAMAGES
        request = request_for(model, args.photos, args.reviews)
        rows = stored_outputs(request, damaged, args.outputs / model)
        labels, baseline = rows.pop("labels"), rows.pop(BASELINE)
        for name, scores in (rows | with_noisy_biases(baseline)).items():
            trials["all"].append(whole := judged(scores, baseline, labels))
            lines.append(row_line(model, name, whole))
            if whole.loss < RUINED:
                for examples, parts in SPLITS.items():
                    for part in subsamples(len(labels), parts, args.seeds):
                        trials[examples].append(judged(scores[part], baseline[part], labels[part]))
    headers = ["model", "row", "F1 lost", "agreement", "estimated loss", "passes by"]
    print(tabulate(lines, headers, "pipe", disable_numparse=True), end="\n\n")
    for examples, found in trials.items():
        above = sum(each.loss > each.estimate.high + PRINTED for each in found)
        below = sum(each.loss < each.estimate.low - PRINTED for each in found)
        print(
            f"- {examples}: of {len(found)} losses, {above} are above the interval, {below} below."
        )
    print()
    finish(
        ["examples", "rule", "sound rows passed", "unsound rows passed", "worst loss passed"],
        [line for examples, found in trials.items() for line in rule_lines(examples, found)],
    )


if __name__ == "__main__":
    main()
