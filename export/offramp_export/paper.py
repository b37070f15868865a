"""--method paper: steps 2 to 12 of Fig. 1 in Savchenko (2020). The refit of step 13 is common."""

import numpy as np

from offramp_calibrate.evidence import Evidence, Outcomes
from offramp_calibrate.heads import SKLEARN_PENALTY, Trainer
from offramp_calibrate.rules import rule_named
from offramp_export.candidates import in_precisions, spaced_exits
from offramp_export.jobs import Choice, Job


def choose_as_paper(job: Job) -> Choice:
    extractor, pictures, labels = job.extractor, job.pictures, job.labels
    backbone, parts = extractor.backbone, job.options.parts
    exits = in_precisions(
        job.named or spaced_exits(backbone), [parts.precision.replace("auto", "fp32")]
    )
    extractor.extract(exits, pictures)

    alone = np.arange(len(labels))
    trainer = Trainer(
        labels,
        alone,
        len(job.classes),
        balanced=False,
        seed=job.options.seed,
        scaling=parts.scaling,
    )
    validates = trainer.folds(2) == 1  # stratified, with delta = 0.5
    if job.tuned_on:  # which is such a half too
        validates = np.array([picture.hash not in job.tuned_on for picture in pictures])
    outcomes = []
    for exit in exits:
        features = extractor.read(exit, pictures)
        head = trainer.fit(features, parts.head, SKLEARN_PENALTY, ~validates)
        outcomes.append(
            Outcomes.of(head.scores(features[validates]), rule_named(parts.rule).confidence)
        )
    evidence = Evidence(labels[validates], alone[validates], outcomes[-1].answers, outcomes, True)
    penalties = dict.fromkeys(exits, SKLEARN_PENALTY)
    return Choice(
        exits,
        [False] * len(exits),
        exits[-1],
        penalties,
        evidence,
        alone[validates],
        trainer,
        labels,
    )
