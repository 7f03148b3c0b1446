"""A model built for estimates, with no weights in memory, inside the worker that traces it."""

import os
from dataclasses import replace
from pathlib import Path

from photofinish.estimation import fake_gpu
from photofinish.estimation.scenarios.scenario import ModelToEstimate
from photofinish.estimation.scenarios.table import refuse_foreign_flags, scenario_for
from photofinish.estimation.trace import Case, Outline, Trace
from photofinish.loading.builder import language_model
from photofinish.request import Destination, Request
from photofinish.scenarios.training.batches import DISTINCT_EXAMPLES


class WeightlessModel:
    """Holds the steps of one model, and traces them when the parent asks.

    The request has at most one sequence length or image size. Unless `weightless` is set, the
    model is built with real weights.
    """

    def __init__(self, name: str, request: Request, folder: Path, weightless: bool) -> None:
        fake_gpu.hide_gpus()
        os.chdir(request.folder or ".")
        request = replace(request, random_weights=True, examples=DISTINCT_EXAMPLES)
        language = language_model(name, request)
        self._scenario = scenario_for(request, is_language_model=bool(language))
        refuse_foreign_flags([self._scenario], request, Destination())
        self._steps = self._scenario.steps(
            ModelToEstimate(
                name=name, language=language, request=request, folder=folder, weightless=weightless
            )
        )

    def outlines(self) -> list[Outline]:
        """Describes each step for the parent."""
        return [
            Outline(
                params={"of": self._scenario.name} | step.params,
                parameters=sum(each.numel() for each in step.module.parameters()),
                fixed_batch_size=step.fixed_batch_size,
                precision_names=self._scenario.precision_names,
            )
            for step in self._steps
        ]

    def trace(self, index: int, case: Case) -> Trace:
        """Traces the step whose outline has this index."""
        return self._steps[index].trace(case)
