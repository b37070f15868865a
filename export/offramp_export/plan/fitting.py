"""A chosen plan, and the same with its heads fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from offramp.progress import track
from offramp_calibrate.evidence import Evidence, Floats, Integers, Outcomes
from offramp_calibrate.familiarity import Familiarity, likeness_to
from offramp_calibrate.heads import Head, Trainer
from offramp_calibrate.plans import in_chain
from offramp_calibrate.samples import Picture
from offramp_export.lanes.exits import Exit
from offramp_export.plan.job import Job
from offramp_export.plan.rehearsing import Route


class Alternative(NamedTuple):
    """Another model that the user could have."""

    name: str
    route: Route
    gain: float  # its accuracy less the reference's


@dataclass(frozen=True)
class Choice:
    """What a method decides."""

    blends: Mapping[Exit, float]  # the exits in order, each with its blend as in `Plan`
    reference: Exit
    evidence: Evidence
    rows: Integers  # of the job's pictures that the evidence is about
    trainer: Trainer
    penalties: Mapping[Exit, float]
    alternatives: Sequence[Alternative] = ()
    remarks: Sequence[str] = ()  # on what the user might have expected instead

    @property
    def exits(self) -> list[Exit]:
        return list(self.blends)


class Vetting(NamedTuple):
    """How a stage of a model that rejects judges whether an image is of any class."""

    measure: Familiarity
    exit: Exit  # whose features it judges by


class Stage(NamedTuple):
    exit: Exit
    head: Head | None  # None where the exit gives class scores itself
    blend: float = 0
    vetting: Vetting | None = None


@dataclass(frozen=True)
class FittedPlan:
    job: Job
    stages: Sequence[Stage]
    choice: Choice

    @classmethod
    def of(cls, job: Job, choice: Choice) -> FittedPlan:
        """Its heads are fitted on every labelled image."""

        def fit(exit: Exit) -> Head | None:
            if exit.is_classifier:
                return None
            features = job.features.of(exit, job.split.pictures)
            return choice.trainer.fit(features, job.request.head, choice.penalties[exit])

        exits = track(choice.exits, "Fitting heads", len(choice.exits))
        return cls(job, [Stage(exit, fit(exit), choice.blends[exit]) for exit in exits], choice)

    @property
    def exits(self) -> list[Exit]:
        return [stage.exit for stage in self.stages]

    def scores(self, pictures: Sequence[Picture]) -> list[Floats]:
        """What each stage should give for some pictures, according to scikit-learn."""
        self.job.features.extract(self.exits, pictures)
        own = []
        for exit, head, *_ in self.stages:
            features = self.job.features.of(exit, pictures)
            own.append(head.scores(features) if head else features)
        return in_chain(own, [stage.blend for stage in self.stages])

    def outcomes(self, pictures: Sequence[Picture]) -> list[Outcomes]:
        """Those scores, with the confidence that each stage should give."""
        outcomes = []
        for stage, scores in zip(self.stages, self.scores(pictures), strict=True):
            own = Outcomes.of(scores, self.job.request.rule.confidence)
            if stage.vetting:
                measure, exit = stage.vetting
                likeness = likeness_to(measure.centres, self.job.features.of(exit, pictures))
                familiarity = measure.weigh(own.scores[:, 0], likeness)
                own = replace(own, confidence=measure.confidence(own.confidence, familiarity))
            outcomes.append(own)
        return outcomes
