"""Finds what changed between two result files, beyond the noise that the files show."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from photofinish.errors import InputError
from photofinish.report import lengths
from photofinish.report.doubts import Z
from photofinish.report.pick import row_title
from photofinish.report.tables import peak_mb
from photofinish.report.text import escape, figure, listed, rise_interval, table
from photofinish.report.views import VIEWS, ranked_view
from photofinish.results import ranking, stats
from photofinish.results.intervals import has_width
from photofinish.results.schema import Interval, Latency, Limits, Quality, Results, Row

# Fresh processes that run the same code differ by about this much.
MEMORY_NOISE_SHARE, MEMORY_NOISE_MB = 0.05, 16.0
FAST_PERCENTILE = 10
# A median that moves further than this from the fast calls is not put down to a busy machine.
MAX_BUSY = 1.4
HASHED = {
    "weights": "the weights",
    "code": "the model's code",
    "data": "the data or its labels",
    "items": "the examples that were scored",
    "calibration_data": "the calibration examples",
    "candidates": "the candidate files",
    "prompts": "the prompts",
    "metric_code": "the metric's code",
}
# The first release lacked two of these hashes, and computed that of the code in another way.
NOT_IN_FIRST_RELEASE = ("code", "items", "calibration_data")
# These options of a request decide which rows a model gets. Each view adds those of its scenario.
ROW_OPTIONS = ("backends", "batch_sizes", "devices", "baseline")
# A slower prefill hides in a whole request's time, so each phase is judged too.
PHASES = {"": "latency_ms", " prefill": "prefill_ms", " decode": "token_ms"}

Pair = tuple[Row, Row]


@dataclass(frozen=True, kw_only=True)
class Ratio(Interval):
    """The new time divided by the old time.

    `firm` is the part of the ratio that the medians, the fast calls and the yardstick all confirm.
    A row that was timed for `one_round` has no interval, and no part of its ratio is firm.
    """

    firm: float
    one_round: bool = False


@dataclass(frozen=True)
class Change:
    """A row that both files have, with the ways in which it got worse or better."""

    old: Row
    new: Row
    time: Ratio | None
    regressions: list[str]
    gains: list[str]
    unsure: bool = False

    @property
    def left_out(self) -> bool:
        """Whether a time budget left the row out of either run, so that nothing was compared."""
        return self.old.left_out or self.new.left_out


def matched(old: Results, new: Results) -> list[Pair]:
    """Pairs the rows. Two runs of one model each are compared whatever the models' names."""
    alone = _is_of_one_model(old) and _is_of_one_model(new)

    def key(row: Row) -> tuple[object, ...]:
        return row.scenario, alone or row.model, row.name, row.device, row.group_label, row.setting

    def best(results: Results) -> dict[tuple[object, ...], Row]:
        """Two searches may settle on other settings, so their winners are compared as well."""
        sound = (
            r
            for r in results.rows
            if r.kind.searched and not ranking.why_unsound(r, results.limits)
        )
        ranked = sorted(sound, key=lambda row: row.throughput or 0)
        return {(alone or row.model, row.device, row.setting): row for row in ranked}

    earlier, won = {key(row): row for row in old.rows}, best(old)
    pairs = [(earlier[key(row)], row) for row in new.rows if key(row) in earlier]
    winners = ((won[place], row) for place, row in best(new).items() if place in won)
    pairs += [pair for pair in winners if key(pair[0]) != key(pair[1])]
    shared = any(before.latency_ms or before.estimate_bytes for before, _ in pairs)
    working = {row.model for row in old.rows if row.status == "ok"}
    if not shared and (alone or working <= {row.model for row in new.rows}):
        raise InputError(
            "the two files have no measured row in common; "
            "run both with the same models, variants, devices, batch sizes and lengths"
        )
    return pairs


def _is_of_one_model(results: Results) -> bool:
    """Tells whether one model was run. Requests count too, since a failed model has no rows."""
    asked = {str(each) for request in results.requests.values() for each in _models(request)}
    return len({row.model for row in results.rows}) == 1 and len(asked) <= 1


def _models(request: Mapping[str, object]) -> Sequence[object]:
    models = request.get("models")
    return models if isinstance(models, list | tuple) else ()


def losses(old: Results, new: Results) -> list[str]:
    """Names the models that worked in OLD and are lost in NEW, and the rows that went missing.

    A row is missing only if NEW asked for the same rows as OLD, so a deliberate subset passes.
    """
    alone = _is_of_one_model(old) and _is_of_one_model(new)
    paired = {before.id for before, _ in matched(old, new)}
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in (row for row in old.rows if row.status == "ok"):
        groups[row.model, row.scenario].append(row)
    found = []
    for (model, scenario), rows in groups.items():
        kept = [r for r in new.rows if r.scenario == scenario and (alone or r.model == model)]
        if not any(row.status == "ok" for row in kept):
            found.append(f"{model} is lost: none of its {scenario} rows ran in NEW")
            continue
        asked = [_row_options(row, new) for row in kept]
        missing = [
            row
            for row in rows
            if row.id not in paired
            and not row.kind.searched
            and (options := _row_options(row, old)) is not None
            and options in asked
            # A search may settle on other batch sizes, so there only a whole variant can be lost.
            and not (_searches(row, options, old) and any(r.name == row.name for r in kept))
        ]
        if missing:
            names = listed(dict.fromkeys(map(row_title, missing)))
            found.append(f"{model} has lost {names}, although NEW asked for the same rows")
    return found


def _searches(row: Row, options: Mapping[str, object], results: Results) -> bool:
    """Tells whether the run that made a row chose its batch sizes by itself."""
    is_first_stage = any(e.kind.searched and e.request == row.request for e in results.rows)
    return options["batch_sizes"] == "auto" or is_first_stage


def _row_options(row: Row, results: Results) -> dict[str, object] | None:
    request = results.requests.get(str(row.request))
    keys = [*ROW_OPTIONS, *(key for view in VIEWS.values() for key in view.row_options)]
    return None if request is None else {key: request.get(key) for key in keys}


def comparable_here(pairs: Sequence[Pair], old: Results, new: Results) -> list[Pair]:
    """Returns the measured pairs whose libraries and hardware are the same in both files.

    A rematch runs both rows here, so it would hide a change of libraries or hardware.
    """
    return [
        pair
        for pair in pairs
        if not (pair[0].is_estimate or pair[0].kind.searched)
        and old.machines[pair[0].machine] == new.machines[pair[1].machine]
    ]


def changes(
    old: Results,
    new: Results,
    percent: float,
    rematched: Mapping[str, Interval] | None = None,
    f1_drop: float = Limits().max_f1_drop,
) -> list[Change]:
    """Compares the paired rows. `rematched` has a rematch's time ratios, by the new row's id."""
    pairs = matched(old, new)
    # Many rows would raise a false alarm by chance, so the intervals hold for all together.
    compared = sum(ranked_view(row).compared_times for row, _ in pairs)
    confidence = 1 - (1 - stats.CONFIDENCE) / max(compared, 1)
    found = []
    for before, after in pairs:
        drift = _drift(before, after) if _same_yardstick(before, after, old, new) else 0.0
        times = {
            phase: _time_ratio(getattr(before, field), getattr(after, field), drift, confidence)
            for phase, field in PHASES.items()
            if getattr(before, field) and getattr(after, field)
        }
        if after.kind.searched:
            times = (
                {"": _capacity_ratio(before, after)} if before.capacity and after.capacity else {}
            )
        if ratio := (rematched or {}).get(after.id):
            times = {"": Ratio(value=ratio.value, low=ratio.low, high=ratio.high, firm=ratio.value)}
        found.append(_judged(before, after, times, percent / 100, old.limits, f1_drop))
    return found


def _time_ratio(old: Latency, new: Latency, drift: float, confidence: float) -> Ratio:
    """Returns the ratio of the medians.

    The ratio is firm as far as the fast calls show it too and the yardstick does not explain it.
    A busy machine only adds time, so what slows a model down must slow its fast calls too.
    """
    plain = math.log(new.median / old.median)
    if (rounds := min(len(old.rounds), len(new.rounds))) < 2:
        # An older log has no rounds. Its means are of many calls, so they decide as they are.
        value, once = new.median / old.median, rounds == 1
        return Ratio(value=value, low=value, high=value, firm=1 if once else value, one_round=once)
    shape = np.clip(_fast_share(new) / _fast_share(old), 1 / MAX_BUSY, MAX_BUSY)
    views = [plain, plain - drift, plain + math.log(shape)]
    welch = stats.unpaired_speedup(new.rounds, old.rounds, confidence)
    half = math.hypot(math.log(welch.high / welch.value), stats.MIN_DIFFERENCE)
    nearest = min(views, key=abs) if min(views) * max(views) > 0 else 0.0
    low, high = min(plain - half, *views), max(plain + half, *views)
    return Ratio(
        value=math.exp(plain), low=math.exp(low), high=math.exp(high), firm=math.exp(nearest)
    )


def _capacity_ratio(before: Row, after: Row) -> Ratio:
    """Returns the ratio of the times that the machine spends on a request."""
    assert before.capacity and after.capacity
    ratio = stats.ratio_of(before.capacity, after.capacity)
    return Ratio(value=ratio.value, low=ratio.low, high=ratio.high, firm=ratio.value)


def _fast_share(latency: Latency) -> float:
    samples = np.concatenate(latency.rounds)
    return float(np.percentile(samples, FAST_PERCENTILE) / np.median(samples))


def _drift(old: Row, new: Row) -> float:
    """Returns the log of the machine's slowdown, as far as the row follows the yardstick."""
    if not (old.latency_ms and new.latency_ms and old.latency_ms.rounds and new.latency_ms.rounds):
        return 0.0
    own = [np.log(stats.medians(each.rounds)) for each in (old.latency_ms, new.latency_ms)]
    theirs = [np.log(row.yardstick_ms) for row in (old, new)]
    spreads = [float(sum(each.var() for each in side)) for side in (own, theirs)]
    follows = min(1.0, math.sqrt(spreads[0] / spreads[1])) if spreads[1] else 1.0
    return float(follows * (np.median(theirs[1]) - np.median(theirs[0])))


def _same_yardstick(before: Row, after: Row, old: Results, new: Results) -> bool:
    """Tells whether the two rows' yardsticks can show the machine's drift.

    With another CPU, PyTorch or thread count, a slower yardstick is a real change.
    """
    settings = {
        (machine.cpu, machine.versions.get("torch"), str(row.params.get("threads")))
        for row, machine in (
            (before, old.machines[before.machine]),
            (after, new.machines[after.machine]),
        )
    }
    return len(settings) == 1 and bool(before.yardstick_ms and after.yardstick_ms)


def _judged(
    before: Row,
    after: Row,
    times: Mapping[str, Ratio],
    share: float,
    limits: Limits,
    f1_drop: float,
) -> Change:
    if before.left_out or after.left_out:
        return Change(before, after, None, [], [])
    worse: list[str] = []
    better: list[str] = []
    faults = [ranking.why_unsound(row, limits) for row in (before, after)]
    if faults[1] and (not faults[0] or (before.status == "ok" and after.status != "ok")):
        worse.append(f"now {'not sound' if after.status == 'ok' else after.status}: {faults[1]}")
    elif faults[0] and not faults[1]:
        better.append("now passes" if ranking.why_unchecked(after, limits) else "now sound")
    unchecked = ranking.why_unchecked(after, limits)
    if unchecked and ranking.state_of(before, limits) == "sound" and _same_examples(before, after):
        worse.append(f"now not checked: {unchecked}")
    if before.capacity and after.requests_per_s == 0:
        worse.append("no longer meets the latency limit")
    elif after.capacity and before.requests_per_s == 0:
        better.append("now meets the latency limit")
    for phase, ratio in times.items():
        how = phase and f"{phase} ({ratio.value - 1:+.0%})"
        if ratio.low > 1 and ratio.firm > 1 + share:
            worse.append(f"slower{how}")
        if ratio.high < 1 and 1 / ratio.firm > 1 + share:
            better.append(f"faster{how}")
    time, slower = times.get(""), "slower" in worse
    # The winners of two searches may differ in their settings, and so in memory.
    is_same_row = (before.name, before.group_label) == (after.name, after.group_label)
    if is_same_row and (peak := peak_mb(before)) and (new_peak := peak_mb(after)):
        noise = max(peak * max(share, MEMORY_NOISE_SHARE), MEMORY_NOISE_MB)
        if new_peak - peak > noise:
            worse.append("more memory")
        elif peak - new_peak > noise:
            better.append("less memory")
    if (old := before.quality) and (new := after.quality):
        same_examples = _same_examples(before, after)
        for name, score in new.scores.items():
            limit = ranking.metric_limit(name, new, replace(limits, max_f1_drop=f1_drop))
            if change := _change_beyond_noise(name, old, new, same_examples, limit):
                finding = f"{'higher' if change > 0 else 'lower'} {score.title}"
                (worse if score.loss(change) > 0 else better).append(finding)
    unsure = bool(time and not slower and time.high > 1 + 2 * max(share, stats.MIN_DIFFERENCE))
    return Change(before, after, time, worse, better, unsure or bool(time and time.one_round))


def _same_examples(before: Row, after: Row) -> bool:
    """Tells whether both rows scored the same files, whatever their preprocessing and labels.

    Where a row has no hash of its examples, the data's name and their number decide.
    """
    old, new = before.params, after.params
    if old.get("items") and new.get("items"):
        return bool(old["items"] == new["items"])
    counts = {row.quality.examples if row.quality else None for row in (before, after)}
    named_alike = bool(old.get("dataset")) and old["dataset"] == new.get("dataset")
    return old.get("data") == new.get("data") or (named_alike and len(counts) == 1)


def _change_beyond_noise(
    name: str, old: Quality, new: Quality, same_examples: bool, limit: float
) -> float:
    """Returns the change in a metric if it passes both the limit and the noise, and otherwise 0.

    On the same examples a metric has no noise. On other examples, a share has the noise of two
    samples. The noise of any other metric is unknown, so its change is not judged.
    """
    if name not in old.scores:
        return 0
    was, now, relative = old.scores[name].value, new.scores[name].value, new.scores[name].relative
    if same_examples:
        noise = 0.0
    elif not relative and 0 <= was <= 1 and 0 <= now <= 1:
        samples = ((was, old.examples), (now, new.examples))
        noise = Z * math.sqrt(sum(share * (1 - share) / max(n, 1) for share, n in samples))
    else:
        return 0
    change = now - was
    if relative:
        change = change / min(was, now) if min(was, now) > 0 else 0
    return change if abs(change) > max(limit, noise) + ranking.ROUNDING else 0


def report(found: Sequence[Change], old: Results, new: Results, rematched: bool) -> str:
    worse = [each for each in found if each.regressions]
    unsure = [each.time for each in found if each.unsure and each.time]
    lost = losses(old, new)
    paired = {each.old.id for each in found}
    gone = sum(r.status == "ok" and not r.kind.searched and r.id not in paired for r in old.rows)
    verdicts = [f"{len(worse)} of {len(found)} rows regressed"] if worse else []
    verdicts += map(escape, lost)
    if not verdicts:
        doubt = f" shown, but {len(unsure)} row(s) are too noisy to tell" if unsure else ""
        verdicts.append(f"No regression{doubt}")
    if left_out := sum(each.left_out for each in found):
        verdicts.append(f"{left_out} row(s) did not fit in a time budget, and were not compared")
    settings = [
        dict.fromkeys(r.setting for r in each.rows if r.kind.searched) for each in (old, new)
    ]
    if all(settings) and not any(each.new.kind.searched for each in found):
        was, now = (escape(listed(each)) for each in settings)
        verdicts.append(f"no capacities were compared, since OLD has {was}, and NEW has {now}")
    if gone:
        verdicts.append(f"NEW lacks {gone} of OLD's rows")
    lines = [f"**{'; '.join(verdicts)}.**"]
    scored = [each for each in found if each.old.quality or each.new.quality] or found
    score = " or ".join(sorted({escape(_scores(each)[0]) for each in scored}))
    memory = "estimated MB" if all(each.new.is_estimate for each in found) else "MB above idle"
    headers = [
        "model",
        "row",
        "median ms" + " or rate" * any(settings),
        "change in time",
        memory,
        score,
        "finding",
    ]
    if found:
        lines.append(table(headers, [_cells(each) for each in found], ["left"] * len(headers)))
    notes = list(dict.fromkeys(_differences(found, old, new)))
    if rematched:
        timed = [(each.old, each.new) for each in found if not each.new.kind.searched]
        if len(timed) < len(found):
            notes.append("A rematch leaves capacities out, so for those the files decide.")
        alike = len(comparable_here(timed, old, new)) == len(timed)
        notes.append(
            "The changes in time are from a rematch."
            if alike
            else "A rematch would hide the change of libraries or hardware, so the files decide."
        )
    if once := sum(each.one_round for each in unsure):
        notes.append(
            f"{once} row(s) were timed for one round, which gives no interval; raise "
            "--iterations, or add --rematch."
        )
    if highs := [each.high for each in unsure if not each.one_round]:
        cure = "give --rematch more pairs" if rematched else "add --rematch to race old against new"
        notes.append(
            f"In {len(highs)} row(s) the noise could hide a slowdown, of up to "
            f"{max(highs) - 1:.0%}; {cure}, or use a quieter machine."
        )
    return "\n\n".join(filter(None, [*lines, "\n".join(f"- {escape(n)}" for n in notes)])) + "\n"


def _scores(change: Change) -> tuple[str, list[float | None]]:
    """Returns the title of the score that the table shows, and its old and new values.

    The score is the new row's deciding metric, or else the old row's, or else that of the view.
    """
    qualities = [row.quality or Quality(examples=0) for row in (change.old, change.new)]
    for quality in reversed(qualities):
        if deciding := quality.deciding:
            scores = (each.scores.get(str(quality.deciding_name)) for each in qualities)
            return deciding.title, [score.value if score else None for score in scores]
    view = ranked_view(change.new)
    return view.score_title, [view.score_value(each) for each in qualities]


def _cells(change: Change) -> list[str]:
    def both(values: Sequence[float | None], show: Callable[[float], str] = figure) -> str:
        shown = ["–" if value is None else show(value) for value in values]
        return "" if shown == ["–", "–"] else " → ".join(shown)

    rows, time = (change.old, change.new), change.time
    finding = ", ".join(
        [*(f"**{escape(each)}**" for each in change.regressions), *map(escape, change.gains)]
    )
    if change.left_out:
        finding = "left out by the time budget"
    title = " → ".join(dict.fromkeys(map(row_title, rows)))
    medians = both([row.latency_ms.median if row.latency_ms else None for row in rows])
    rates = both([row.requests_per_s for row in rows])
    return [
        escape(" → ".join(dict.fromkeys(row.model for row in rows))),
        escape(", ".join(filter(None, [title, change.new.setting]))),
        f"{rates} requests/s" if rates else medians,
        _change_in_time(time) if time else "",
        both([peak_mb(row) for row in rows]),
        both(_scores(change)[1], "{:.4f}".format),
        finding or ("too noisy to tell" if change.unsure else "no change"),
    ]


def _change_in_time(time: Ratio) -> str:
    text = f"{time.value - 1:+.1%}"
    return f"{text} ({rise_interval(time)})" if has_width(time) else text


def _differences(found: Sequence[Change], old: Results, new: Results) -> Iterator[str]:
    for change in found:
        machines = old.machines[change.old.machine], new.machines[change.new.machine]
        before, after = (
            vars(replace(machine, versions={})) | machine.versions | row.params
            for machine, row in zip(machines, (change.old, change.new), strict=True)
        )
        scores = [row.quality and row.quality.deciding for row in (change.old, change.new)]
        if len(titles := [score.title for score in scores if score]) == len(set(titles)) == 2:
            yield f"{change.new.model} was judged by {titles[0]}, and is now judged by {titles[1]}."
        if _may_hide_a_loss(change):
            yield (
                f"{change.new.model} has no labels, so each row is held only to its own run's "
                "baseline, and a loss of F1 that the baseline shares does not show."
            )
        timed = [lengths.shape_in_words(row) for row in (change.old, change.new)]
        if "lengths" in before | after and timed[0] != timed[1]:
            yield (
                f"{change.new.model} was timed on {timed[0]}, and is now timed on {timed[1]}, so "
                "its times differ for that reason too; --input-shape gives both runs one shape."
            )
        across_releases = ("items" in before) != ("items" in after)
        for key in (key for key in before | after if before.get(key) != after.get(key)):
            if across_releases and key in NOT_IN_FIRST_RELEASE:
                continue
            if key == "data" and "items" in before and "items" in after:
                if before["items"] == after["items"]:
                    yield (
                        f"{change.new.model} was scored on the same examples, but their "
                        "preprocessing or labels differ."
                    )
            elif key == "data" and _same_examples(change.old, change.new):
                yield (
                    f"{change.new.model} differs in the data, its preprocessing or its labels. "
                    "The data's name and size are the same, so the scores are compared as those "
                    "of the same examples."
                )
            elif key in HASHED:
                yield f"{change.new.model} differs in {HASHED[key]}."
            elif change.new.kind.searched and key in ("instances", "threads", "max_wait_ms"):
                continue
            elif key not in ("unreadable", "lengths", "cut", "pipeline"):
                was, now = before.get(key), after.get(key)
                yield f"The environment differs: {key} was {was}, and is {now}."
    paired = {"OLD": {each.old.id for each in found}, "NEW": {each.new.id for each in found}}
    for (name, ids), results in zip(paired.items(), (old, new), strict=True):
        if alone := [row for row in results.rows if row.id not in ids]:
            yield f"{len(alone)} row(s) are only in {name}, such as {_with_model(alone[0])}."


def _may_hide_a_loss(change: Change) -> bool:
    """Tells whether a classifier's weights have changed, with no labels to score them on."""
    quality, row = change.new.quality, change.new
    if quality is None or quality.agreement is None or quality.deciding or row.random_weights:
        return False
    return change.old.params.get("weights") != row.params.get("weights")


def _with_model(row: Row) -> str:
    return f"{row_title(row)} of {row.model}"
