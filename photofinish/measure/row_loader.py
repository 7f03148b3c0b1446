"""Takes a job up to its timing: it is built, loaded into a worker, scored, judged and warmed up."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from photofinish.errors import OutOfTime, RowFailure
from photofinish.measure import rounds
from photofinish.measure.builds import Builds
from photofinish.measure.calls import runner_in
from photofinish.measure.jobs import Built, Job, Outputs, Scored
from photofinish.measure.judging import judged
from photofinish.measure.options import MeasureOptions
from photofinish.measure.score_once import ScoredVariants
from photofinish.measure.shared_rounds import LoadedRow
from photofinish.processes.worker import ForkServer
from photofinish.results import stats
from photofinish.results.schema import MB, Row


class RowLoader:
    """Loads the rows of one group, and keeps the outputs that they are judged against.

    `stand_in` is the baseline of a smaller batch, which gives the reference outputs if this group's
    baseline cannot run. Outputs are stored in `folder`.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        server: ForkServer,
        options: MeasureOptions,
        folder: Path,
        builds: Builds | None = None,
        scored_variants: ScoredVariants | None = None,
        stand_in: Job | None = None,
    ) -> None:
        self.baseline = jobs[0]
        self._jobs = {job.row.id: job for job in jobs}
        self._server, self._options, self._folder = server, options, folder
        self._builds = builds or Builds(server, options.timeout_s)
        self._scored_variants = scored_variants
        self._stand_in = stand_in
        self._reference: Outputs | None = None
        self._expected: dict[str, Outputs] = {}
        self._baseline_was_scored_once = False

    def load_baseline(self) -> LoadedRow:
        loaded, outputs = self._load(self.baseline)
        self._baseline_was_scored_once = loaded.row.scored_at_batch_size is not None
        if loaded.row.status == "ok":
            self._reference = outputs
        return loaded

    def load_variant(self, job: Job, rows: dict[str, Row]) -> LoadedRow:
        """Loads a variant. `rows` holds the group's rows as far as they are known, by id."""
        if self._reference is None and not job.stands_alone:
            if not self._stand_in:
                raise _nothing_to_check_against("the baseline", rows[job.row.baseline_id])
            self._reference = self._outputs_again(self._stand_in)
        if (other := job.checked_against) and other not in (job.row.id, *self._expected):
            if rows[other].status != "ok":
                raise _nothing_to_check_against(rows[other].name, rows[other])
            self._expected[other] = self._outputs_again(self._jobs[other])
        loaded, outputs = self._load(job)
        if job.checked_against == job.row.id:
            self._expected[job.row.id] = outputs
        return loaded

    def _outputs_again(self, job: Job) -> Outputs:
        """Recomputes the outputs of a row that was finished earlier."""
        timeout_s = self._options.timeout_s
        try:
            with rounds.load(self._server, job, self._builds.get(job), timeout_s) as worker:
                return runner_in(worker).score(timeout_s, self._new_folder()).outputs
        except RowFailure as failure:
            raise did_not_run_again(job, failure) from None

    def _load(self, job: Job) -> tuple[LoadedRow, Outputs]:
        timeout_s = self._options.timeout_s
        built = self._builds.get(job)
        variants = self._scored_variants if job.scores_once and not built.warnings else None
        # If the model itself depends on the batch size, every variant must be seen to follow it.
        may_repeat = job.row.is_baseline or self._baseline_was_scored_once
        earlier = variants.find(job.row) if variants and may_repeat else None
        # Outputs are kept beyond their row only if other rows are checked against them.
        kept = job.row.is_baseline or job.checked_against == job.row.id
        folder = self._new_folder() if kept else self._folder / "latest"
        worker = rounds.load(self._server, job, built, timeout_s)
        try:
            scored = runner_in(worker).score(timeout_s, folder, earlier, job.row.batch_size)
            runner = rounds.warm(worker, self._options.warmup, job.requests)
            row = self._judged(job, built, scored)
        except Exception:
            worker.close()
            raise
        if variants and row.status == "ok":
            variants.keep(row, scored.outputs)
        return LoadedRow(job, row, runner, scored.has_extra_figures), scored.outputs

    def _new_folder(self) -> Path:
        """Makes a folder for kept outputs. A retry that fails must not cut earlier ones short."""
        return Path(tempfile.mkdtemp(dir=self._folder))

    def _judged(self, job: Job, built: Built, scored: Scored) -> Row:
        row = replace(
            job.row,
            memory_mb=scored.memory,
            scored_at_batch_size=scored.at_batch_size,
            build_s=built.build_s and round(built.build_s, 3),
            build_cached=built.cached,
            artifact_mb=built.size_bytes and stats.digits(built.size_bytes / MB, 4),
            load_s=round(scored.load_s, 3),
            first_call_ms=stats.digits(scored.first_call_ms),
            ran=scored.ran,
        )
        outputs = scored.outputs
        reference = outputs if row.is_baseline or self._reference is None else self._reference
        expected = (
            self._expected.get(job.checked_against, outputs) if job.checked_against else reference
        )
        return judged(row, job, built, outputs, reference, expected)


def did_not_run_again(job: Job, failure: RowFailure) -> RowFailure:
    """Returns the failure of a row that needed `job`, which ran before but has now failed."""
    if isinstance(failure, OutOfTime):
        return failure
    name = "the baseline" if job.row.is_baseline else job.row.name
    return RowFailure("failed", f"{name} did not run again: {failure}")


def _nothing_to_check_against(name: str, row: Row) -> RowFailure:
    if row.left_out:
        return OutOfTime()
    return RowFailure("failed", f"there is nothing to check it against: {name} is {row.status}")
