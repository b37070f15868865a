"""Scored and timed exits, put to the planner, which knows only numbers."""

from collections.abc import Iterable, Mapping, Sequence

from offramp_calibrate import planning
from offramp_calibrate.evidence import Evidence, Floats
from offramp_calibrate.floors import MOST_CLASSES_KEPT_WHOLE, least_leans, matching_leans
from offramp_calibrate.plans import Candidate, Plan
from offramp_export.lanes.exits import Exit
from offramp_export.plan.costs import Cost
from offramp_export.plan.job import Job
from offramp_export.plan.panel import Panel, Scores
from offramp_export.plan.space import space_of


def ranked_references(job: Job, scores: Scores, precision: str = "fp32") -> list[Exit]:
    """The exits that could be the reference, the most accurate first."""
    exits = space_of(job).references([x for x in scores if x.lane.precision == precision])
    return sorted(exits, key=lambda exit: (-scores[exit].accuracy, scores[exit].misfit))


class Pool:
    def __init__(
        self, panel: Panel, scores: Scores, costs: Mapping[Exit, Cost], reference: Exit
    ) -> None:
        self._panel, self._scores, self._reference = panel, scores, reference
        self._candidates = {x: Candidate(x.lane, x.cut.position, *costs[x]) for x in scores}
        self._exits = {candidate: exit for exit, candidate in self._candidates.items()}
        job, candidates = panel.job, self._candidates
        precision, space = job.request.precision, space_of(job)
        kept = job.task.classifier  # it is in FP32, and so may be the exits on the way to it
        allowed = [x for x in scores if precision in ("auto", x.lane.precision) or kept]
        substitutes = [] if reference in allowed else ranked_references(job, scores, precision)
        # A model keeps only the reference's answers, and a floor needs its scores.
        endings = [reference] if job.floors else space.endings(allowed)
        self._space = planning.Space(
            [candidates[exit] for exit in allowed],
            candidates[reference],
            named=[[candidates[exit] for exit in plan] for plan in space.plans(allowed)],
            endings=[candidates[exit] for exit in endings],
            substitute=candidates[substitutes[0]] if substitutes else None,
        )

    def propose(self, alpha: float, limit: float) -> list[Plan]:
        """For a test on all the job's images. `limit` is on the slowest path."""
        job, images = self._panel.job, self._panel.evidence(self._scores[self._reference])
        worth = job.split.worth(job.task.mimics_classifier)
        return self._planner(alpha, limit).propose(images, self._leaning(self._scores), worth)

    def settle(
        self, proposed: Sequence[Plan], alpha: float, panel: Panel, scores: Scores
    ) -> tuple[Plan, Evidence]:
        """`scores` are of the proposals' exits on `panel`. It may raise `NoPlan`."""
        images = panel.evidence(scores[self._reference])
        plan, _ = self._planner(alpha).settle(proposed, images, self._leaning(scores, panel))
        job, count = panel.job, len(panel.job.task.classes)
        kept = count if job.floors or count <= MOST_CLASSES_KEPT_WHOLE else None
        return plan, plan.evidence(images, self._numbers(scores), job.request.rule.confidence, kept)

    def shortlist(self) -> list[Exit]:
        """The exits that are not plainly beaten by cheaper ones."""
        return self.exits(planning.shortlist(self._space, self._numbers(self._scores)))

    def exits(self, candidates: Iterable[Candidate]) -> list[Exit]:
        return [self._exits[candidate] for candidate in candidates]

    def exits_in(self, plans: Iterable[Plan]) -> list[Exit]:
        """With their references."""
        return self.exits(dict.fromkeys(x for plan in plans for x in (*plan.exits, plan.reference)))

    def _planner(self, alpha: float, limit: float = float("inf")) -> planning.Planner:
        return planning.Planner(
            self._space._replace(limit=limit), self._panel.job.request.rule, alpha
        )

    def _leaning(self, scores: Scores, panel: Panel | None = None) -> dict[Candidate, Floats]:
        """About as the floors will make them, which is near enough to choose a plan by."""
        panel, numbers = panel or self._panel, self._numbers(scores)
        if not (guards := panel.guards()):
            return numbers
        reference = scores[self._reference].scores
        answers = (reference + least_leans(reference, guards, spares=True)).argmax(axis=1)
        return {x: each + matching_leans(each, guards, answers) for x, each in numbers.items()}

    def _numbers(self, scores: Scores) -> dict[Candidate, Floats]:
        return {self._candidates[exit]: scored.scores for exit, scored in scores.items()}
