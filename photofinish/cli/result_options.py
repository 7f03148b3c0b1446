"""The options of the commands that read result files: `report`, `pick` and `compare`."""

from pathlib import Path

from photofinish.options import shared, values
from photofinish.options.option import Option, Sections, option, switch
from photofinish.report.views import PICKED
from photofinish.request import MAX_BATCH_SIZE

QUALITY = (shared.F1_LIMIT, *shared.LIMITS)


def _at_most(flag: str, help: str) -> Option:
    return option(flag, help, type=values.real(0, 1e9), metavar="X")


def _length(flag: str, help: str) -> Option:
    return option(flag, help, type=values.whole(1, values.MAX_TOKENS), metavar="N")


REPORT: Sections = {
    "the report": (
        option("files", "default: the newest run", nargs="*", type=Path, metavar="FILE"),
        option(
            "--out",
            "write to this file (default: standard output)",
            exclusive="destination",
            type=Path,
            metavar="FILE",
        ),
        option(
            "--update",
            "rewrite the results between the markers in this file",
            exclusive="destination",
            type=Path,
            metavar="README",
        ),
        option(
            "--format",
            "default: by the ending of --out",
            type=str.lower,
            choices=["markdown", "html", "csv"],
        ),
        shared.PRICE,
    ),
    "limits on quality": QUALITY,
}
PICK: Sections = {
    "the choice": (
        option("file", "default: the newest run", nargs="?", type=Path, metavar="FILE"),
        option(
            "--objective",
            "default: latency, or in training throughput",
            type=str.lower,
            choices=["latency", "throughput"],
        ),
        option(
            "--backends", "variants or wildcards that may win", type=values.words, metavar="A,B"
        ),
        option("--batch-size", "only this size", type=values.whole(1, MAX_BATCH_SIZE), metavar="N"),
        option("--device", "only this device", type=str.lower, metavar="DEVICE"),
        shared.RATE,
        switch("--json", "print the pick as JSON"),
    ),
    "limits on time and memory": (
        _at_most("--max-latency-ms", "the median time of a batch"),
        _at_most("--max-p99-ms", "the 99th percentile of a batch's time"),
        _at_most("--max-ttft-ms", "the median time to the first token"),
        _at_most("--max-token-ms", "the median time for each further token"),
        _at_most("--max-memory-mb", "the peak memory, on top of the idle process's"),
    ),
    "limits on quality": QUALITY,
    "the export": (
        option("--export", "write the winner as a folder to deploy", type=Path, metavar="DIR"),
        switch("--overwrite", "replace an earlier export"),
        *shared.TRUST,
        shared.VERBOSE,
    ),
    "where the file holds several": (
        option("--model", "the model to pick for", metavar="NAME"),
        option("--machine", "the machine's id, such as m2", metavar="ID"),
        option("--scenario", "the scenario", type=str.lower, choices=list(PICKED)),
        _length("--prompt-tokens", "the prompt's length"),
        _length("--new-tokens", "the tokens that were generated"),
        _length("--beams", "the beams that were searched"),
        option("--phase", "the phase", type=str.lower, choices=["both", "prefill", "decode"]),
    ),
}
COMPARE: Sections = {
    "what counts as worse": (
        option("old", "the earlier result file", type=Path, metavar="OLD"),
        option("new", "the later result file", type=Path, metavar="NEW"),
        option(
            "--fail-above",
            "the slowdown or growth in memory that fails (default: 5)",
            type=values.percent,
            default=5.0,
            metavar="PERCENT",
        ),
        option(
            "--max-f1-drop",
            "the loss of F1 that fails (default: 0.01)",
            dest="f1_drop",
            type=values.real(0, 1),
            default=0.01,
            metavar="X",
        ),
    ),
    "a rematch": (
        option(
            "--rematch",
            "build both again and time them in turns, which no drift can upset (default: 8 pairs)",
            type=values.whole(2, 1000),
            nargs="?",
            const=8,
            metavar="PAIRS",
        ),
        *shared.TRUST,
        shared.VERBOSE,
    ),
}
