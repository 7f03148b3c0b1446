"""The options of `photofinish estimate`."""

from pathlib import Path

from photofinish.estimation.gpus import GPUS
from photofinish.options import shared, values
from photofinish.options.option import Sections, option, switch
from photofinish.request import MAX_BATCH_SIZE
from photofinish.scenarios.training import scenario as training
from photofinish.scenarios.training.recipes import ESTIMATED

OPTIONS: Sections = {
    "what is estimated": (
        option(
            "--train",
            "estimate a training step (default: inference, or generation for a language model)",
            dest="scenario",
            action="store_const",
            const=training.SCENARIO.name,
        ),
        option(
            "--batch-sizes",
            "batch sizes (default: as for run or train)",
            type=values.wholes(1, MAX_BATCH_SIZE),
            metavar="N,N",
        ),
        option("--precisions", ", ".join(ESTIMATED), type=values.among(ESTIMATED), metavar="A,B"),
        *training.step_options(several=True),
        *shared.LENGTHS,
        shared.STEPS,
    ),
    "the hardware": (
        option("--gpu", f"mark what fits on one of {', '.join(GPUS)}", metavar="NAME"),
        option(
            "--memory-gb",
            "mark what fits in this memory",
            type=values.real(0.001, 1e6),
            metavar="X",
        ),
        option(
            "--world-sizes --world-size",
            "GPUs that train together",
            type=values.wholes(1, 2**20),
            metavar="N,N",
        ),
        training.strategy_option("both"),
        switch("--time-operators", "also time each operator on this machine"),
        *shared.MACHINE,
    ),
    "the model and its data": (*shared.MODEL, *shared.INPUTS, *shared.DATA, *shared.LABELS),
    "the result file": (
        option("--out", "also write a result file", type=Path, metavar="FILE"),
        switch("--overwrite", "replace the file at --out"),
    ),
}
