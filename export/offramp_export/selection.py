"""Choose the plan: screen many exits cheaply, then settle the few that matter on every image."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

from offramp.devices import Device
from offramp_calibrate.evidence import Evidence, Integers
from offramp_calibrate.heads import LS_SVM, PENALTIES, SCREENING_PENALTY, Trainer
from offramp_calibrate.planning import Candidate, Planner
from offramp_calibrate.promise import Promise, images_needed
from offramp_calibrate.samples import Picture
from offramp_export.candidates import candidate_cuts, faster_precision, in_precisions, smaller_sizes
from offramp_export.costs import Cost, time_exits
from offramp_export.exits import Exit
from offramp_export.features import Extractor, NonFiniteFeatures
from offramp_export.options import Options
from offramp_export.panel import Panel, Scored, screening_rows

log = logging.getLogger(__name__)

_SCREENING_IMAGES = 3200
_FINAL_PLANS, _FINAL_REFERENCES = 8, 3
_HARMLESS_LOSS = 0.02  # past this, the fast precision is not trusted alone at the small sizes

Scores = Mapping[Exit, Scored]


@dataclass(frozen=True)
class Choice:
    """A plan, with what it takes to fit its heads and set its thresholds."""

    exits: list[Exit]
    penalties: list[float]
    blends: list[bool]
    reference: Exit
    evidence: Evidence
    trainer: Trainer
    classes: Integers  # each image's label, or its likeliest one


@dataclass
class Selection:
    extractor: Extractor
    options: Options
    device: Device  # that the plan is for
    class_count: int
    named: Sequence[Exit] = ()  # the user's exits, in FP32
    classifier: Exit | None = None  # the user's own, which then is the reference and ends the plan

    def choose(self, pictures: Sequence[Picture], labels: Integers) -> Choice:
        rows = screening_rows(labels, _SCREENING_IMAGES, self.options.seed)
        panel = self.panel([pictures[row] for row in rows], labels[rows], self.reference_lane())
        scores = self.screen(panel, has_more_images=len(rows) < len(pictures))
        costs = self.time(list(scores))

        finalists = [
            *(
                e
                for each in islice(self.choices(panel, scores, costs), _FINAL_PLANS)
                for e in each.exits
            ),
            *self.references(scores)[:_FINAL_REFERENCES],
            *self._fallback(scores),
        ]
        scores = panel.score(LS_SVM, dict.fromkeys(finalists, PENALTIES))
        if len(rows) < len(pictures):
            panel = self.panel(pictures, labels, finalists)
            scores = panel.score(LS_SVM, _own_penalties(scores, finalists))
        best = next(self.choices(panel, scores, costs))
        if self.options.parts.head == LS_SVM:
            return best
        # Other heads are too slow to screen with, so they take over the exits and their penalties.
        finalists = [*best.exits, best.reference, *self._fallback(scores)]
        scores = panel.score(self.options.parts.head, _own_penalties(scores, finalists))
        return next(self.choices(panel, scores, costs))

    def screen(self, panel: Panel, has_more_images: bool = False) -> Scores:
        """Score the reference's lane, and then the other lanes that could help."""

        def score(exits: Sequence[Exit], precision: str) -> dict[Exit, Scored]:
            new = [exit for exit in in_precisions(exits, [precision]) if exit not in scores]
            return panel.score(LS_SVM, dict.fromkeys(new, (SCREENING_PENALTY,)))

        scores: dict[Exit, Scored] = {}
        scores |= score(self.reference_lane(), "fp32")
        images = Promise(panel.evidence(scores[self.references(scores)[0]])).images
        can_cascade = has_more_images or images + 1e-6 >= images_needed(2, self.options.alpha)
        others = self._others() if can_cascade or self.named else []
        # A size has one precision, and the user's classifier stays as it is.
        convertible = others if self.classifier else [*self.reference_lane(), *others]

        if self.options.parts.precision != "auto":
            return scores | score(convertible, self.options.parts.precision)
        if can_cascade and convertible and (fast := faster_precision(self.extractor, self.device)):
            try:
                scores |= score(convertible, fast)
            except NonFiniteFeatures:
                log.info("The backbone overflows in %s, so it stays in FP32.", fast.upper())
            else:
                first_lane = [exit for exit in convertible if exit.size == convertible[0].size]
                scores |= score(first_lane, "fp32")
                best = [
                    max(scores[exit].accuracy for exit in in_precisions(first_lane, [precision]))
                    for precision in ("fp32", fast)
                ]
                if best[0] - best[1] <= _HARMLESS_LOSS:
                    return scores
        return scores | score(others, "fp32")

    def time(self, exits: Sequence[Exit]) -> Mapping[Exit, Cost]:
        return time_exits(self.extractor, exits, self.class_count, self.device)

    def references(self, scores: Scores, precision: str = "fp32") -> list[Exit]:
        """The exits that could be the reference, the most accurate first."""
        if self.classifier:
            return [self.classifier]
        exits = [
            e
            for e in in_precisions(self.named[-1:] or self.reference_lane(), [precision])
            if e in scores
        ]
        return sorted(exits, key=lambda exit: (-scores[exit].accuracy, scores[exit].misfit))

    def choices(self, panel: Panel, scores: Scores, costs: Mapping[Exit, Cost]) -> Iterator[Choice]:
        """Plans that keep the promise, fastest first.

        If a precision was demanded and none does, the reference is taken in that precision.
        """
        options, precision = self.options, self.options.parts.precision
        candidates = {
            e: Candidate(
                e.size, e.cut.position, e.precision, s.scores, *costs[e], e == self.classifier
            )
            for e, s in scores.items()
        }
        exit_of = {candidate: exit for exit, candidate in candidates.items()}
        allowed = {
            exit: candidate
            for exit, candidate in candidates.items()
            if precision in ("auto", exit.precision) or self.classifier
        }
        for reference in [self.references(scores)[0], *self.references(scores, precision)[:1]]:
            evidence = panel.evidence(scores[reference])
            planner = Planner(evidence, candidates[reference], options.parts.rule, options.alpha)
            if self.named:
                plans = planner.rank(self._named_plans(allowed))
            else:
                plans = planner.search(list(allowed.values()))
            for plan in plans:
                exits = [exit_of[candidate] for candidate in plan.exits]
                penalties, evidence = (
                    [scores[exit].penalty for exit in exits],
                    planner.evidence(plan),
                )
                yield Choice(
                    exits, penalties, plan.blends, reference, evidence, panel.trainer, panel.classes
                )
            if plans:
                return

    def _fallback(self, scores: Scores) -> list[Exit]:
        """Closer scoring may rule out every plan found so far; with these, one is always left."""
        demanded = self.references(scores, self.options.parts.precision)[:1]
        return demanded + self.reference_lane() if self.named else demanded

    def _named_plans(self, allowed: Mapping[Exit, Candidate]) -> Iterator[list[Candidate]]:
        """The user's exits, with every choice of a precision for each size."""
        sizes = list({exit.size for exit in self.named})
        for precisions in product(sorted({exit.precision for exit in allowed}), repeat=len(sizes)):
            plan = [replace(e, precision=precisions[sizes.index(e.size)]) for e in self.named]
            if all(exit in allowed for exit in plan):
                yield [allowed[exit] for exit in plan]

    def reference_lane(self) -> list[Exit]:
        """The exits in the reference's lane."""
        if self.named:
            return [exit for exit in self.named if exit.size == self.named[-1].size]
        backbone = self.extractor.backbone
        exits = [Exit(cut, backbone.size) for cut in candidate_cuts(backbone)]
        return [*exits, self.classifier] if self.classifier else exits

    def _others(self) -> list[Exit]:
        if self.named:
            return [exit for exit in self.named if exit.size != self.named[-1].size]
        backbone = self.extractor.backbone
        sizes = smaller_sizes(backbone, self.options.min_size)
        return [Exit(cut, size) for size in sizes for cut in candidate_cuts(backbone)]

    def panel(self, pictures: Sequence[Picture], labels: Integers, exits: Sequence[Exit]) -> Panel:
        return Panel(self.extractor, pictures, labels, self.class_count, self.options, exits)


def _own_penalties(scores: Scores, exits: Sequence[Exit]) -> dict[Exit, Sequence[float]]:
    return {exit: [scores[exit].penalty] for exit in exits}
