"""Find the plan: estimate each option's noise, choose on paper, and run the choice whole to see whether it holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from deploykit.formats import format_of
from deploykit.machines import Isa
from deploykit.quantizer.judge import Check, NoiseJudge
from deploykit.quantizer.options import MEASURABLY_LESS, USEFUL_TIME, Option, Options, unmeasured
from deploykit.quantizer.plans import Margin, Menu, cheapest_avoiding
from deploykit.quantizer.sizing import Fit, most_accurate_fit
from deploykit.quantizer.survey import survey
from deploykit.quantizer.trials import TrialModel
from deploykit.quantizer.weights import Weight
from deploykit.support import progress

Plan: TypeAlias = dict[Weight, Option]

# Other recordings differ, so a plan uses no more than this share of the allowed noise, whatever that costs.
SNR_LIMIT = 10**-0.2  # 2 dB
AGREEMENT_LIMIT = 0.65**2  # changed results grow with the root of the noise
# More margin is taken where it is cheap, and still more where it is nearly free.
MARGINS = Margin(10**-0.7, time=0.25, bytes=0.05), Margin(10**-1.2, time=0.03, bytes=0.01)

# Runs of the whole model on a few samples: to share out the noise, and when that is only for the report.
SURVEY_TRIALS, REPORT_TRIALS = 48, 16
# The noisiest few weights have every option measured, if they cause this share of the noise.
MOST_EXAMINED, EXAMINED_SHARE = 3, 0.1
# How far one run of a whole plan may correct the estimates. One wild result says little about a better plan.
LEAST_CORRECTION, MOST_CORRECTION = 0.3, 3.0


@dataclass(frozen=True)
class CheckedPlan:
    plan: Plan
    check: Check


class Search:
    def __init__(self, trials: TrialModel, judge: NoiseJudge, options: Options) -> None:
        self._trials, self._judge, self._options = trials, judge, options
        self._limit = AGREEMENT_LIMIT if judge.counts_agreement else SNR_LIMIT
        self.unreached = [weight for weight in trials.weights if not options.is_reached(weight)]
        self._first = {weight: self._first_option(weight) for weight in progress.track(trials.weights, "Rounding")}
        self._menus = {weight: [option] for weight, option in self._first.items()}
        self._surveyed: dict[Weight, np.ndarray] = {}  # the noise share of each weight's first option
        self._measured: dict[Option, np.ndarray] = {}

    def fastest_within_budget(self) -> CheckedPlan:
        first = CheckedPlan(self._first, self._check(self._first))
        has_plenty = not first.check.failures and first.check.noise_share.max() <= MARGINS[-1].noise_share
        if has_plenty or not self._first:
            self._survey(REPORT_TRIALS)
            return first
        self._survey(SURVEY_TRIALS)
        self._complete_menus()
        found = first if self._holds(first.check) else self._first_that_holds(first)
        if not self._holds(found.check):
            return found
        # What was measured last may show that there is margin to take, or that some was paid for in vain.
        plan = self._choose(self._correction(found))
        if plan != found.plan and self._holds(check := self._check(plan)):
            return CheckedPlan(plan, check)
        return found

    def most_accurate_within(
        self, most_bytes: int, isa: Isa, size_of: Callable[[Plan, bool], int]
    ) -> tuple[CheckedPlan, Fit]:
        """`size_of` compiles a plan, with compact code or without."""
        if not self._first:
            return CheckedPlan({}, self._check({})), Fit((), False, size_of({}, False))
        self._survey(SURVEY_TRIALS)
        self._complete_menus()
        menu = replace(self._menu(), bytes=self._table(lambda weight, option: weight.packed_bytes(option.stored, isa)))
        fit = most_accurate_fit(menu, most_bytes, lambda picks, compact: size_of(self._plan(picks), compact))
        plan = self._plan(fit.picks)
        return CheckedPlan(plan, self._check(plan)), fit

    def noise_share(self, weight: Weight, option: Option) -> np.ndarray:
        """As measured, or else the first option's, in proportion to their local errors."""
        noise = self._measured.get(option)
        if noise is None:
            noise = self._surveyed[weight] * option.local_error / (self._first[weight].local_error or 1)
        return noise + 1e-6 * option.local_error  # even where nothing shows, a failing plan can be made safer

    def first_noise_share(self, weight: Weight) -> float:
        return float(self._surveyed[weight].max())

    def _first_option(self, weight: Weight) -> Option:
        return unmeasured(weight) if weight in self.unreached else self._options.cheapest(weight)

    def _first_that_holds(self, failed: CheckedPlan) -> CheckedPlan:
        """Each failure makes the estimates more pessimistic, and faster so, until the original weights are left."""
        tried, caution = [failed.plan], 1.0
        while (estimate := self._estimate(failed.plan)).any():
            correction = self._correction(failed)
            if (share := caution * (correction * estimate).max()) <= self._limit:  # the estimates did not foresee it
                caution *= 1.5 * self._limit / share
            while (plan := self._choose(caution * correction)) in tried:
                caution *= 1.5
            failed = CheckedPlan(plan, self._check(plan))
            if self._holds(failed.check):
                break
            caution *= 1.2 ** len(tried)
            tried.append(plan)
        return failed

    def _holds(self, check: Check) -> bool:
        return not check.failures and check.noise_share.max() <= self._limit

    def _check(self, plan: Plan) -> Check:
        return self._judge.check({weight: self._trials.pack(weight, option.stored) for weight, option in plan.items()})

    def _measure(self, plan: Plan) -> np.ndarray:
        return self._judge.noise_share({w: self._trials.pack(w, option.stored) for w, option in plan.items()})

    def _survey(self, most_trials: int) -> None:
        def measure(group: Sequence[Weight]) -> np.ndarray:
            return self._measure({weight: self._first[weight] for weight in group})

        errors = {weight: option.local_error for weight, option in self._first.items() if option.local_error}
        self._surveyed = dict.fromkeys(self._first, np.zeros(self._judge.parts)) | survey(errors, measure, most_trials)

    def _complete_menus(self) -> None:
        for weight in progress.track(self._trials.weights, "Rounding to other precisions"):
            if weight not in self.unreached:
                self._menus[weight] = self._options.menu(weight)
        kernels = {w: [format_of(option.stored).trial_kernel for option in menu] for w, menu in self._menus.items()}
        self._trials.expect(kernels)
        noise = self._estimate(self._first)
        noisiest = sorted(self._first, key=self.first_noise_share, reverse=True)[:MOST_EXAMINED]
        examined = [weight for weight in noisiest if self.first_noise_share(weight) > EXAMINED_SHARE * noise.max()]
        for weight in progress.track(examined, "Examining the noisiest layers"):
            self._menus[weight] = [self._best_by_trial(weight, option) for option in self._menus[weight]]

    def _best_by_trial(self, weight: Weight, favourite: Option) -> Option:
        """Local errors cannot tell which of a layer's outputs matter, so its best rounding may be another."""
        if favourite.rounding is None:
            return favourite
        self._measured[favourite] = self._measure({weight: favourite})
        for option in self._options.every_rounding(weight, format_of(favourite.stored)):
            if option.rounding != favourite.rounding and option.local_error < 4 * favourite.local_error:
                noise = self._measure({weight: option})
                if noise.max() < MEASURABLY_LESS**2 * self._measured[favourite].max():
                    favourite, self._measured[option] = option, noise
        return favourite

    def _estimate(self, plan: Plan) -> np.ndarray:
        return sum((self.noise_share(*each) for each in plan.items()), np.zeros(self._judge.parts))

    def _correction(self, found: CheckedPlan) -> np.ndarray:
        """Noise adds up only roughly, and the survey ran few samples."""
        estimate = self._estimate(found.plan)
        ratio = np.divide(found.check.noise_share, estimate, out=np.ones_like(estimate), where=estimate > 0)
        return ratio.clip(LEAST_CORRECTION, MOST_CORRECTION)

    def _choose(self, correction: np.ndarray) -> Plan:
        menu, is_coarse = self._menu(), self._table(lambda _, option: option.is_coarse)
        menu = replace(menu, noise=menu.noise * correction)
        return self._plan(cheapest_avoiding(is_coarse, USEFUL_TIME, menu, self._limit, MARGINS))

    def _menu(self) -> Menu:
        cycles, sizes = self._table(lambda _, option: option.cycles), self._table(lambda _, option: option.bytes)
        return Menu(self._table(self.noise_share), cycles, sizes, self._options.cost(cycles, sizes))

    def _table(self, figure: Callable[[Weight, Option], float | np.ndarray]) -> np.ndarray:
        rows = [[figure(weight, option) for option in menu] for weight, menu in self._menus.items()]
        width = max(map(len, rows))
        return np.array([row + row[-1:] * (width - len(row)) for row in rows], float)

    def _plan(self, picks: Sequence[int] | np.ndarray) -> Plan:
        menus = zip(self._menus.items(), picks, strict=True)
        return {weight: menu[min(pick, len(menu) - 1)] for (weight, menu), pick in menus}
