"""What an export works on, and what it decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from offramp.devices.choosing import Device
from offramp.devices.profiles import Profile
from offramp.progress import track
from offramp_calibrate.evidence import Evidence, Floats, Integers, Outcomes
from offramp_calibrate.familiarity import Familiarity, likeness_to
from offramp_calibrate.heads import Head, Trainer
from offramp_calibrate.plans import in_chain
from offramp_calibrate.rules import rule_named
from offramp_calibrate.samples import Picture
from offramp_export.lanes.exits import Exit, pooled_for
from offramp_export.lanes.features import Extractor
from offramp_export.options import Options
from offramp_export.plan.costs import Cost


@dataclass(frozen=True)
class Job:
    options: Options
    device: Device  # that the plan is for
    extractor: Extractor
    pictures: Sequence[Picture]  # the labelled ones first
    labels: Integers
    classes: tuple[str, ...]
    named: Sequence[Exit]  # the user's exits, in FP32
    classifier: Exit | None  # the user's own, which then is the reference and ends the plan
    profile: Profile | None = None  # of another machine, whose costs then decide the plan
    tuned_on: frozenset[bytes] = frozenset()  # hashes of the pictures that fine-tuning saw


@dataclass(frozen=True)
class Choice:
    """A plan, with what it takes to fit its heads and set its thresholds."""

    exits: list[Exit]
    blends: Sequence[float]  # see `Plan`
    reference: Exit
    penalties: Mapping[Exit, float]
    evidence: Evidence
    rows: Integers  # of the job's pictures that the evidence is about
    trainer: Trainer
    likely_classes: Integers  # each image's label, or a guess at it
    screened: Mapping[Exit, tuple[float, Cost]] = field(default_factory=dict)  # with accuracy
    familiarity: Sequence[Familiarity] = ()  # of each exit, if the model refuses strangers


def fit_heads(job: Job, choice: Choice, exits: Sequence[Exit]) -> list[Head | None]:
    """Heads fitted on every labelled image. The user's classifier needs none."""

    def fit(exit: Exit) -> Head:
        features = job.extractor.read(exit, job.pictures)
        return choice.trainer.fit(features, job.options.parts.head, choice.penalties[exit])

    exits_in_turn = track(exits, "Fitting heads", len(exits))
    return [None if exit == job.classifier else fit(exit) for exit in exits_in_turn]


def exit_scores(
    job: Job, choice: Choice, heads: Sequence[Head | None], pictures: Sequence[Picture]
) -> list[Floats]:
    """What each stage of the plan should give for some pictures, according to scikit-learn."""
    job.extractor.extract(choice.exits, pictures)
    features = (job.extractor.read(exit, pictures) for exit in choice.exits)
    own = [x if head is None else head.scores(x) for head, x in zip(heads, features, strict=True)]
    return in_chain(own, choice.blends)


def pooled_features(job: Job, exit: Exit, pictures: Sequence[Picture]) -> Floats:
    pooled = pooled_for(job.extractor.backbone, exit)
    job.extractor.extract([pooled], pictures)
    return job.extractor.read(pooled, pictures)


def exit_outcomes(
    job: Job, choice: Choice, scores: Sequence[Floats], pictures: Sequence[Picture]
) -> list[Outcomes]:
    """`exit_scores`, with the confidence that each stage should give."""
    outcomes = [Outcomes.of(each, rule_named(job.options.parts.rule).confidence) for each in scores]
    for index, measure in enumerate(choice.familiarity):
        own, features = outcomes[index], pooled_features(job, choice.exits[index], pictures)
        familiarity = measure.weigh(own.scores[:, 0], likeness_to(measure.centres, features))
        outcomes[index] = replace(own, confidence=measure.confidence(own.confidence, familiarity))
    return outcomes
