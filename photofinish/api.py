"""The Python API: a function for each command that measures, and the object with its results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from photofinish.cli import parser
from photofinish.errors import InputError
from photofinish.interfaces import Metric, Model
from photofinish.processes import torchrun
from photofinish.report.markdown import report
from photofinish.report.pick import Pick, PickOptions, pick
from photofinish.report.records import records
from photofinish.report.sections import Section, sections
from photofinish.report.views import one_model, refuse_unusable_limits
from photofinish.request import Destination, Origin, Request
from photofinish.results.schema import Row
from photofinish.results.writer import open_result_file
from photofinish.runs.early_refusals import refuse_early
from photofinish.runs.row_limit import refuse_too_many
from photofinish.runs.server import start_server
from photofinish.scenarios.table import BY_COMMAND, SCENARIOS
from photofinish.storage import cache
from photofinish.storage.paths import write_whole

if TYPE_CHECKING:
    import pandas

METRIC_FILE = "metric.pkl"


class Benchmark:
    """The results of a run. `path` is their file, which lasts only if `out` named it."""

    def __init__(self, origin: Origin, scratch: contextlib.ExitStack) -> None:
        self.path = origin.path
        self._origin, self._results = origin, origin.results
        weakref.finalize(self, scratch.close)

    @property
    def rows(self) -> list[Row]:
        return list(self._results.rows)

    def pick(self, **options: Any) -> Pick:
        """Takes the options of `photofinish pick`, such as `max_latency_ms` and `export`."""
        args = parser.from_keywords("pick", ["results"], options)
        results = dataclasses.replace(
            self._results, limits=self._results.limits.with_options(vars(args))
        )
        chosen = pick(one_model(sections(results), vars(args)), parser.applied(PickOptions(), args))
        if not (args.export and chosen.row):
            return chosen
        from photofinish.runs.export import export

        with start_server(args.verbose) as server:
            checked = export(chosen.row, self._origin, args.export, args.overwrite, server)
        return dataclasses.replace(chosen, export=checked)

    def to_markdown(self, **options: Any) -> str:
        """Gives the report as markdown.

        This and the other reports take `photofinish report`'s options.
        """
        return report(self._sections(options))

    def to_dataframe(self, **options: Any) -> pandas.DataFrame:
        import pandas

        return pandas.DataFrame(records(self._sections(options)))

    def to_html(self, path: str | os.PathLike[str] | None = None, **options: Any) -> str:
        from photofinish.report.page import page

        text = page(self._sections(options))
        if path is not None:
            write_whole(Path(path), text.encode())
        return text

    def __repr__(self) -> str:
        return self.to_markdown()

    def _repr_html_(self) -> str:
        from photofinish.report.page import fragment

        return fragment(self._sections({}))

    def _sections(self, options: dict[str, Any]) -> list[Section]:
        args = parser.from_keywords("report", ["results"], options)
        limits = self._results.limits.with_options(vars(args))
        results = dataclasses.replace(self._results, limits=limits)
        found = sections(results, self.path.name, args.price_per_hour)
        refuse_unusable_limits(found, vars(args))
        return found


def benchmark(
    model: Any,
    inputs_or_data: Any = None,
    *,
    labels: Any = None,
    classes: Sequence[str] | None = None,
    preprocess: Callable[[Sequence[Any]], Any] | None = None,
    name: str | None = None,
    **options: Any,
) -> Benchmark:
    """Measures a module, a `Model`, or any MODEL of `photofinish run`, in other processes.

    The data is a batch (a tensor, or a tuple or dictionary of them), a dataset or its loader, a
    list of items for `preprocess`, or a path. `options` are those of `photofinish run`, such as
    `backends=["onnx-*"]`, `batch_sizes=[1, 16]` or `out="run.json"`. `metric` may also be a
    function of the outputs and the labels, or a `Metric`.
    """
    return _measured(
        "run", _Given(model, inputs_or_data, labels, classes, preprocess, name), options
    )


def train(
    model: Any,
    inputs_or_data: Any = None,
    *,
    labels: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    classes: Sequence[str] | None = None,
    preprocess: Callable[[Sequence[Any]], Any] | None = None,
    name: str | None = None,
    **options: Any,
) -> Benchmark:
    """Measures a training step of a copy of the model, with the options of `photofinish train`.

    The model and data are as for `benchmark`; `labels` may be any targets. `loss` takes the
    outputs and the targets. `optimizer` is a name, a class, an optimizer whose settings are
    copied, or a function of the parameters.
    """
    objects = {"loss": loss, "optimizer": optimizer}
    given = _Given(model, inputs_or_data, labels, classes, preprocess, name)
    return _measured("train", given, options | objects)


def capacity(
    model: Any,
    inputs_or_data: Any = None,
    *,
    max_p99_ms: float,
    labels: Any = None,
    classes: Sequence[str] | None = None,
    preprocess: Callable[[Sequence[Any]], Any] | None = None,
    name: str | None = None,
    **options: Any,
) -> Benchmark:
    """Finds the most requests a second within a p99, with the options of `photofinish capacity`.

    The model and data are as for `benchmark`, and each example is one request.
    """
    given = _Given(model, inputs_or_data, labels, classes, preprocess, name)
    return _measured("capacity", given, options | {"max_p99_ms": max_p99_ms})


def estimate(
    model: Any, inputs: Any = None, *, name: str | None = None, **options: Any
) -> Benchmark:
    """Predicts memory and time with no GPU, with the options of `photofinish estimate`.

    A module's weights may be on the `meta` device. `loss` and `optimizer` are as for `train`.
    """
    return _measured(
        "estimate", _Given(model, inputs, options.pop("labels", None), name=name), options
    )


@dataclasses.dataclass(frozen=True)
class _Given:
    model: Any
    data: Any
    labels: Any
    classes: Sequence[str] | None = None
    preprocess: Callable[[Sequence[Any]], Any] | None = None
    name: str | None = None

    @property
    def live(self) -> bool:
        return not isinstance(self.model, str | os.PathLike)

    @property
    def title(self) -> str:
        if not self.live:
            return os.fspath(self.model)
        return (
            self.name
            or type(self.model.module if isinstance(self.model, Model) else self.model).__name__
        )


def _measured(command: str, given: _Given, options: dict[str, Any]) -> Benchmark:
    given, objects = _split_options(given, options)
    metric = _take_metric(options)
    args = parser.from_keywords(command, [given.title], options)
    request = dataclasses.replace(parser.request_of(args), live_metric="yes" if metric else None)
    if torchrun.world_size() and command in BY_COMMAND and BY_COMMAND[command].follow_order:
        raise InputError(f"under torchrun, use the command: torchrun ... -m photofinish {command}")
    refuse_early([dataclasses.replace(request, live="yes" if given.live else None)])
    if measures := command != "estimate":
        measure_options = parser.measure_options_of(args)
        refuse_too_many([dataclasses.replace(request, live="yes" if given.live else None)])
    with contextlib.ExitStack() as scratch:
        folder = scratch.enter_context(cache.scratch())
        out, resume = args.out or folder / "results.json", measures and args.resume
        with (
            open_result_file(
                out, resume=resume, overwrite=args.overwrite, resumable=measures
            ) as file,
            start_server(args.verbose) as server,
        ):
            from photofinish.runs import estimates, run

            request = _hand_over(given, objects, request, folder)
            if metric:
                (folder / METRIC_FILE).write_bytes(metric)
                request = dataclasses.replace(request, live_metric=str(folder / METRIC_FILE))
            if measures:
                file.limits = file.limits.with_options(vars(args))
                request = dataclasses.replace(request, limits=file.limits.typed_values)
                check = _live_check(given, request)
                list(run.run(request, measure_options, server, file, check))
            else:
                destination = parser.applied(Destination(), args)
                list(estimates.estimate(request, destination, server, file))
        origin = Origin(results=file.results, path=file.path, live=request.live)
        return Benchmark(parser.applied(origin, args), scratch.pop_all())


def _split_options(given: _Given, options: dict[str, Any]) -> tuple[_Given, dict[str, Any]]:
    """Moves paths and names into `options`, and takes a live loss or optimizer out of them."""
    if given.data is None and not isinstance(options.get("data", ""), str | os.PathLike):
        given = dataclasses.replace(given, data=options.pop("data"))
    if isinstance(given.data, str | os.PathLike):
        options["data"], given = given.data, dataclasses.replace(given, data=None)
    keys = (
        k
        for k in ("loss", "optimizer")
        if not isinstance(options.get(k), str | list | tuple | None)
    )
    objects = {key: options.pop(key) for key in list(keys)}
    own = (given.data, given.classes, given.preprocess, given.name)
    if not given.live and any(each is not None for each in own):
        raise InputError(
            f"{given.model} brings its own preprocessing; give it only a path to its data"
        )
    if objects and not given.live:
        raise InputError(
            f"with a model by name, give the {min(objects)} by name or as file.py:function"
        )
    if given.labels is not None and given.data is None:
        raise InputError("labels go with a batch or a list; data at a path brings its own")
    return given, objects


def _take_metric(options: dict[str, Any]) -> bytes | None:
    """Pickles a metric that is a function or a `Metric`, and leaves its name in `options`."""
    if not (callable(given := options.get("metric")) or isinstance(given, Metric)):
        return None
    from photofinish.quality.own_metric import as_metric, pickled

    options["metric"] = (metric := as_metric(given)).name
    return pickled(metric)


def _live_check(given: _Given, request: Request) -> Callable[[Any], None] | None:
    """Gives the check of a copy against the live module, unless other weights are asked for."""
    check = SCENARIOS[request.scenario].check_live_module
    if not (check and given.live) or request.weights or request.random_weights:
        return None
    from photofinish.loading import live

    model = live.unwrapped(given.model)
    if isinstance(model, Model) and model.random_weights:
        return None
    module = model.module if isinstance(model, Model) else model
    return functools.partial(check, module)


def _hand_over(given: _Given, objects: dict[str, Any], request: Request, folder: Path) -> Request:
    scenario = SCENARIOS[request.scenario]
    if objects and not scenario.hand_over:
        raise InputError(f"the {min(objects)} is for training; leave it out")
    if not given.live:
        return request
    from photofinish.loading import live

    # Some more than are scored, to calibrate on.
    most = (scored := request.max_examples()) and scored + 64
    model = live.Live(given.model, given.preprocess, given.classes)
    # A scenario that takes the data itself needs no pass over it for rare classes.
    live.hand_over(model, given.data, given.labels, most, folder, not scenario.hand_over)
    if scenario.hand_over:
        scenario.hand_over(objects, given.data, given.labels, folder)
    return dataclasses.replace(request, live=str(folder))
