"""The options of `photofinish estimate`."""

from pathlib import Path

from photofinish.estimation.gpus import DATA_SHEETS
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
        training.EPOCH_SAMPLES,
    ),
    "the hardware": (
        option(
            "--gpu", f"one of {', '.join(DATA_SHEETS)}, or one that you measured", metavar="NAME"
        ),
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
        option(
            "--price-per-hour",
            "add the cost of an epoch at this price",
            type=values.real(1e-6, 1e9),
            metavar="X",
        ),
        switch("--time-operators", "also time each operator on this machine"),
        *shared.MACHINE,
    ),
    "the model and its data": (*shared.MODEL, *shared.INPUTS, *shared.DATA, *shared.LABELS),
    "the result file": (
        option("--out", "also write a result file", type=Path, metavar="FILE"),
        switch("--overwrite", "replace the file at --out"),
    ),
}
MEASURE_GPU: Sections = {
    "the GPU": (
        option("--name", "what --gpu will call it (default: from its own name)", type=str.lower),
        option(
            "--index",
            "which GPU of this machine (default: 0)",
            type=values.whole(0, 1023),
            default=0,
            metavar="N",
        ),
        switch("--overwrite", "replace an earlier measurement of that name"),
        shared.VERBOSE,
    ),
}
