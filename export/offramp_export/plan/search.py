"""Choose the plan: time the exits that survive screening, search, and test on every image."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from offramp.devices.timing import time_steps
from offramp.errors import OfframpError
from offramp_calibrate.classifiers import LS_SVM
from offramp_calibrate.evidence import Integers, route, shares
from offramp_calibrate.floors import with_floors
from offramp_calibrate.planning import NoPlan
from offramp_export.lanes.exits import Exit
from offramp_export.plan.costs import Cost, costs_of, profile_for
from offramp_export.plan.fitting import Alternative, Choice
from offramp_export.plan.job import Job
from offramp_export.plan.panel import Panel, Scores
from offramp_export.plan.pool import Pool, ranked_references
from offramp_export.plan.rehearsing import Route, with_blank_heads
from offramp_export.plan.remarks import why_in_fp32
from offramp_export.plan.screening import screen

_MENU_ALPHAS = (0.005, 0.01, 0.02, 0.04, 0.08)
_FINAL_REFERENCES = 3
_TRIES = 4  # at a plan whose slowest path, timed whole, is within --max-ms
_LEEWAY = 0.97


def choose_fastest(job: Job) -> Choice:
    alphas, max_ms = sorted({job.request.alpha, *_MENU_ALPHAS}), job.request.max_ms
    panel, scores, faster, gains = screen(job, alphas)
    profile = profile_for(job, list(scores))
    costs = costs_of(job, profile, scores)
    leading = ranked_references(job, scores)[:_FINAL_REFERENCES]
    tuned = panel.tune({exit: scores[exit] for exit in leading})
    search = _Search(panel, scores, tuned, costs, alphas)
    limit = _LEEWAY * max_ms - profile.upload_milliseconds / profile.batch_size
    with suppress(NoPlan):
        for _ in range(_TRIES):
            choice = search.choose(limit)
            # Another machine's stages cannot be timed here.
            slowest = 0 if job.profile or limit == math.inf else _slowest_path(job, choice.exits)
            if slowest <= max_ms:
                remarks = list(why_in_fp32(choice.exits, faster, job.task))
                menu = list(search.menu(limit, choice.reference, gains))
                return replace(choice, alternatives=menu, remarks=remarks)
            limit = _LEEWAY * min(limit, search.time_of(choice.exits)) * max_ms / slowest
    raise OfframpError(search.why_none_fits())


class _Search:
    def __init__(
        self, panel: Panel, screened: Scores, tuned: Scores, costs: Mapping[Exit, Cost],
        alphas: Sequence[float],
    ) -> None:  # fmt: skip
        """The reference is the best of the `tuned` exits."""
        self._job, self._panel, self._costs, self._alphas = panel.job, panel, costs, alphas
        self._scores, self._tuned = {**screened, **tuned}, dict(tuned)
        self._reference = ranked_references(panel.job, tuned)[0]
        self._pool = Pool(panel, self._scores, costs, self._reference)

    def choose(self, limit: float) -> Choice:
        job, request, panel, pool = self._job, self._job.request, self._panel, self._pool
        proposed = pool.propose(request.alpha, limit)
        finalists = [self._reference, *pool.exits_in(proposed)]
        self._tuned |= panel.tune({x: self._scores[x] for x in finalists if x not in self._tuned})
        scores, penalties = self._tuned, {exit: self._tuned[exit].penalty for exit in finalists}
        is_sample = len(panel.split.pictures) < len(job.split.pictures)
        if is_sample:
            panel = Panel(job, job.split)
        # Other heads are too slow to screen with, so they take over the exits and their penalties.
        if is_sample or request.head != LS_SVM:
            scores = panel.score(request.head, {x: [each] for x, each in penalties.items()})
        plan, evidence = pool.settle(proposed, request.alpha, panel, scores)
        blends = dict(zip(pool.exits(plan.exits), plan.blends, strict=True))
        (reference,) = pool.exits([plan.reference])
        return Choice(blends, reference, evidence, panel.counted, panel.trainer, penalties)

    def menu(
        self, limit: float, baseline: Exit, gains_on_fp32: Mapping[Exit, float]
    ) -> Iterator[Alternative]:
        """The best plans for other alphas, and the reference alone in each precision.

        `baseline` is what the chosen plan is held against, which may be the reference's substitute.
        """
        request, reference = self._job.request, self._reference
        gain_of = partial(self._panel.gain, baseline=self._scores[baseline].answers)
        if request.rule.promises and request.head == LS_SVM and not request.rejects:
            for alpha in (alpha for alpha in self._alphas if alpha != request.alpha):
                with suppress(NoPlan):
                    taken, answers = self._best_for(alpha, limit)
                    yield Alternative(f"--alpha {alpha:g}", taken, gain_of(answers))
        for exit, gain in {reference: 0, **gains_on_fp32}.items():
            if exit.in_precision("fp32") == reference:
                name = f"the reference in {exit.lane.precision.upper()}"
                gain += gain_of(self._scores[reference].answers)
                yield Alternative(name, Route([exit], [1]), gain)

    def time_of(self, exits: Sequence[Exit]) -> float:
        """Of the slowest path, as the sum of its timed parts."""
        reaches = {exit.lane: self._costs[exit].reach for exit in exits}
        return sum(reaches.values()) + sum(self._costs[exit].overhead for exit in exits)

    def why_none_fits(self) -> str:
        request, enough = self._job.request, ""
        for alpha in (alpha for alpha in self._alphas[::-1] if alpha > request.alpha):
            with suppress(NoPlan):
                self._best_for(alpha, _LEEWAY * request.max_ms)
                enough = f" ({alpha:g} would do)"
        alone = self.time_of([self._reference])
        return (
            f"No plan was found whose slowest path takes at most {request.max_ms:g} ms and that "
            f"stays within alpha of {self._reference}, which takes {alone:.3g} ms alone. "
            f"Raise --max-ms, raise --alpha{enough}, or give smaller backbones."
        )

    def _best_for(self, alpha: float, limit: float) -> tuple[Route, Integers]:
        """A plan, and its answers."""
        proposed = self._pool.propose(alpha, limit)
        plan, evidence = self._pool.settle(proposed, alpha, self._panel, self._scores)
        evidence, _ = with_floors(evidence, self._job.floors, self._job.task.classes)
        leaves, answers = route(evidence.exits, self._job.request.rule.thresholds(evidence, alpha))
        taken = Route(self._pool.exits(plan.exits), shares(leaves, len(plan.exits)).tolist())
        return taken, answers


def _slowest_path(job: Job, exits: Sequence[Exit]) -> float:
    (rehearsal,) = with_blank_heads(job, [Route(exits, [0] * len(exits))])
    (laps,) = time_steps([rehearsal.slowest_path(job.networks.pixels.size, job.device)], seconds=1)
    return sum(laps) / job.device.batch_size
