"""`photofinish.benchmark`: a run from Python, and its results as an object."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from photofinish import arguments
from photofinish.errors import InputError
from photofinish.folders import cache_folder, write_whole
from photofinish.interfaces import Model
from photofinish.processes.worker import ForkServer
from photofinish.report.markdown import report
from photofinish.report.pick import Pick, Wishes, pick
from photofinish.report.records import records
from photofinish.report.sections import Section, one_model, sections
from photofinish.request import Origin
from photofinish.result_file import open_result_file
from photofinish.results import Row

if TYPE_CHECKING:
    import pandas


class Benchmark:
    """The results of `benchmark`. `path` is their file, which lasts only if `out` named it."""

    def __init__(self, origin: Origin, folder: Path) -> None:
        self.path = origin.path
        self._origin, self._results = origin, origin.results
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    @property
    def rows(self) -> list[Row]:
        return list(self._results.rows)

    def pick(self, **options: Any) -> Pick:
        """Takes the options of `photofinish pick`, such as `max_latency_ms` and `export`."""
        args = arguments.from_keywords("pick", "results", options)
        results = dataclasses.replace(
            self._results, limits=arguments.applied(self._results.limits, args)
        )
        chosen = pick(one_model(sections(results), vars(args)), arguments.applied(Wishes(), args))
        if not (args.export and chosen.row):
            return chosen
        from photofinish.runs.export import export

        with ForkServer(args.verbose) as server:
            checked = export(chosen.row, self._origin, args.export, args.overwrite, server)
        return dataclasses.replace(chosen, export=checked)

    def to_markdown(self, **options: Any) -> str:
        """Takes the options of `photofinish report`, such as `price_per_hour`; so do the next."""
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
        args = arguments.from_keywords("report", "results", options)
        limits = arguments.applied(self._results.limits, args)
        results = dataclasses.replace(self._results, limits=limits)
        return sections(results, self.path.name, args.price_per_hour)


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
    `backends=["onnx-*"]`, `batch_sizes=[1, 16]` or `out="run.json"`.
    """
    if inputs_or_data is None and not isinstance(options.get("data", ""), str | os.PathLike):
        inputs_or_data = options.pop("data")
    if isinstance(inputs_or_data, str | os.PathLike):
        options["data"], inputs_or_data = inputs_or_data, None
    live = not isinstance(model, str | os.PathLike)
    if not live and any(each is not None for each in (inputs_or_data, classes, preprocess, name)):
        raise InputError(f"{model} brings its own preprocessing; give it only a path to its data")
    if labels is not None and inputs_or_data is None:
        raise InputError("labels go with a batch or a list; data at a path brings its own")
    title = name or type(model.module if isinstance(model, Model) else model).__name__
    args = arguments.from_keywords("run", title if live else os.fspath(model), options)
    (cache_folder() / "live").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=cache_folder() / "live"))
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        out = args.out or folder / "results.json"
        with (
            open_result_file(out, resume=args.resume, overwrite=args.overwrite) as file,
            ForkServer(args.verbose) as server,
        ):
            from photofinish.runs.run import run

            request, effort = arguments.settings(args, file)
            if live:
                from photofinish.inference.live import Live, hand_over

                # Some more than are scored, to calibrate on.
                most = (scored := request.most_examples()) and scored + 64
                hand_over(Live(model, preprocess, classes), inputs_or_data, labels, most, folder)
                request = dataclasses.replace(request, live=str(folder))
            list(run(request, effort, server, file))
        on_failure.pop_all()
    origin = Origin(results=file.results, path=file.path, live=request.live)
    return Benchmark(arguments.applied(origin, args), folder)
