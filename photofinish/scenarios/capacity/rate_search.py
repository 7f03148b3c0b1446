"""Finds, by real trials, the highest rate at which a loaded setting keeps its p99 limit."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from photofinish.errors import OutOfTime
from photofinish.results import stats
from photofinish.results.schema import Capacity, Trial
from photofinish.scenarios.capacity.load import MAX_LATE_SHARE, poisson_arrivals, run_trial
from photofinish.scenarios.capacity.pool import Pool
from photofinish.scenarios.capacity.settings import Goal, Setting
from photofinish.scenarios.capacity.simulation import LONG_RUN_REQUESTS, Simulation

# A p99 needs five requests beyond it.
MIN_REQUESTS, MAX_REQUESTS = 100 * stats.TAIL_SAMPLES, 2_000_000
# A trial lasts `LIMITS_IN_TRIAL` times the latency limit, but at least `--trial-seconds` and at
# most `MAX_LENGTHENING` times that.
LIMITS_IN_TRIAL, MAX_LENGTHENING = 20, 5
MAX_TRIALS = 6
# A step changes the rate by a factor between these. The search ends where it would be smaller.
MIN_STEP, MAX_STEP = 1.03, 1.3
# Two rates within this factor of each other count as near.
NEAR = 1.15
# If `MIN_REQUESTS` makes a trial `HASTY_LENGTHENING` times too long, the search is hasty: it
# multiplies each rate by `HASTY_AIM`, ends a trial as soon as it has missed, and stops sooner.
HASTY_LENGTHENING, HASTY_AIM, HASTY_LATE_SHARE = 4, 0.93, 0.012
# This many simulated trials show the sampling error. `T_95` is Student's t for that number.
SEEDS, T_95 = 20, 2.09
# The report's curve has further, shorter trials at these shares of the capacity.
CURVE_LOADS, CURVE_SHARE = (0.5, 0.8), 1 / 4


class RateSearch:
    """Runs trials that all follow one pattern of arrivals, so that only their rate differs.

    A short trial that happens to have no burst would flatter the setting. Of several seeds, the
    search therefore takes the one whose simulated capacity is nearest to that of a long run.
    """

    def __init__(
        self,
        pool: Pool,
        setting: Setting,
        goal: Goal,
        simulation: Simulation,
        show: Callable[[str], None] = lambda _: None,
        may_be_hasty: bool = False,
    ) -> None:
        self._pool, self._setting, self._simulation, self._show = pool, setting, simulation, show
        self._limit_ms = goal.max_p99_ms
        self.predicted = simulation.capacity(self._limit_ms)
        wanted_s = LIMITS_IN_TRIAL * self._limit_ms / 1e3
        trial_s = np.clip(wanted_s, goal.trial_s, MAX_LENGTHENING * goal.trial_s)
        self._count = int(np.clip(self.predicted * trial_s, MIN_REQUESTS, MAX_REQUESTS))
        is_long = self._count > HASTY_LENGTHENING * trial_s * self.predicted
        self.is_hasty = may_be_hasty and is_long
        short = min(self._count, LONG_RUN_REQUESTS)
        rates = np.array([simulation.capacity(self._limit_ms, short, e) for e in range(SEEDS)])
        self._seed = int(np.abs(rates - self.predicted).argmin())
        spread = rates.std(ddof=1) / rates.mean() if rates.any() else 0
        # At saturation all simulated trials agree, but the number of arrivals still varies.
        sampling_error = T_95 * max(spread, self._count**-0.5)
        self._margin = 1 + math.hypot(sampling_error, stats.MIN_DIFFERENCE)
        self.trials: list[Trial] = []

    def find(self, is_leader: bool = False) -> Capacity | None:
        """Returns the highest rate that a whole trial held, or None if none did.

        A leader, which is a setting that may win, also gets the trials for the report's curve.
        """
        try:
            estimates = self._search(is_leader) if self.predicted else {}
        except OutOfTime:
            if not any(each.met for each in self.trials):
                raise
            estimates = {each: each.rate for each in self.trials}
        best = max((e for e in self.trials if e.met), key=lambda e: e.rate, default=None)
        if best is None:
            return None
        # Trials near the capacity that disagree with it show how much the machine drifted.
        near = [e for each, e in estimates.items() if 1 / NEAR < each.rate / best.rate < NEAR]
        if above := [each.rate for each in self.trials if each.rate > best.rate]:
            near = [min(each, *above) for each in near]
        if is_leader and self._pool.is_alive and not self.is_hasty:
            with contextlib.suppress(OutOfTime):
                for load in CURVE_LOADS:
                    self.trial(load * best.rate, CURVE_SHARE)
        return Capacity(
            value=best.rate,
            low=stats.digits(min(best.rate, *near) / self._margin, 4),
            high=stats.digits(max(best.rate, *near) * self._margin, 4),
            trial=best,
        )

    def repeat(self, capacity: Capacity) -> Capacity:
        """Tries a capacity again, and widens its interval by the drift that this shows."""
        estimate = capacity.value * self._step_after(self.trial(capacity.value))
        return replace(capacity, low=min(capacity.low, stats.digits(estimate / self._margin, 4)))

    def trial(self, rate: float, share: float = 1) -> Trial:
        rate, count = stats.digits(rate, 4), max(int(share * self._count), MIN_REQUESTS)
        self._show(f"{count:,} requests at {rate:,g} a second")
        arrivals_s = poisson_arrivals(count, self._seed) / rate
        late_share = HASTY_LATE_SHARE if self.is_hasty else MAX_LATE_SHARE
        found = run_trial(self._pool, self._setting, arrivals_s, self._limit_ms, late_share)
        median, p95, p99 = map(stats.digits, np.percentile(found.latencies_ms, [50, 95, 99]))
        trial = Trial(
            rate=rate,
            requests=len(found.latencies_ms),
            median_ms=median,
            p95_ms=p95,
            p99_ms=p99,
            mean_wait_ms=stats.digits(found.waits_ms.mean(), 3),
            met=p99 <= self._limit_ms and not found.overloaded,
            overloaded=found.overloaded,
            generator_busy_share=stats.digits(found.busy_share, 2),
            generator_lag_ms=stats.digits(np.percentile(found.lags_ms, 99), 3),
        )
        self.trials.append(trial)
        return trial

    def _search(self, is_leader: bool) -> dict[Trial, float]:
        """Steps towards the capacity, and returns each trial's estimate of it."""
        estimates, rate = {}, self.predicted
        min_step = (NEAR if is_leader else math.inf) if self.is_hasty else MIN_STEP
        for number in range(MAX_TRIALS):
            trial = self.trial(rate * HASTY_AIM if self.is_hasty else rate)
            estimates[trial] = rate = trial.rate * self._step_after(trial)
            met = max((each.rate for each in self.trials if each.met), default=0)
            above = (each.rate for each in self.trials if not each.met and each.rate > met)
            missed = min(above, default=math.inf)
            if (trial.met and rate < trial.rate * min_step) or missed < met * MIN_STEP**2:
                break
            if not met:
                rate = min(rate, trial.rate / MIN_STEP ** (2**number))
            elif not met * MIN_STEP <= rate <= missed / MIN_STEP:
                rate = math.sqrt(met * missed)
        return estimates

    def _step_after(self, trial: Trial) -> float:
        """Returns the factor on the rate that would move this trial's p99 to the limit."""
        alike = self._simulation.capacity(trial.p99_ms)
        step = self.predicted / alike if alike else MAX_STEP if trial.met else 0
        if trial.overloaded:
            step = min(step, 1 / MIN_STEP**2)
        elif trial.p99_ms < self._limit_ms / 2:
            # Near saturation the slope says nothing, and only a further trial finds the edge.
            step = max(step, MIN_STEP**3)
        return float(np.clip(step, 1 / MAX_STEP, MAX_STEP))
