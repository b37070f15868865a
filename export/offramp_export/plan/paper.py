"""--method paper: steps 2 to 12 of Fig. 1 in Savchenko (2020). The refit of step 13 is common."""

import numpy as np

from offramp_calibrate.evidence import Evidence, Integers, Outcomes
from offramp_calibrate.heads import SKLEARN_PENALTY, Trainer
from offramp_calibrate.rules import rule_named
from offramp_export.plan.candidates import in_precisions, spaced_exits
from offramp_export.plan.jobs import Choice, Job
from offramp_export.plan.panel import Panel


def choose_as_paper(job: Job) -> Choice:
    extractor, pictures, labels = job.extractor, job.pictures, job.labels
    backbone, parts = extractor.backbone, job.options.parts
    exits = in_precisions(
        job.named or spaced_exits(backbone), [parts.precision.replace("auto", "fp32")]
    )
    extractor.extract(exits, pictures)

    # The paper takes every image to be independent. A promise cannot.
    rule, rows = rule_named(parts.rule), np.arange(len(labels))
    groups: Integers = rows
    altered = False
    if rule.promises:
        panel = Panel(job, range(len(labels)), [])
        groups, altered = panel.trainer.groups, panel.are_altered
    trainer = Trainer(
        labels,
        groups,
        len(job.classes),
        balanced=False,
        seed=job.options.seed,
        scaling=parts.scaling,
    )
    validates = trainer.folds(2) == 1  # stratified, with delta = 0.5
    if job.tuned_on:  # which is such a half too
        tuned = [picture.hash in job.tuned_on for picture in pictures]
        validates = ~np.isin(groups, groups[tuned])
    outcomes = []
    for exit in exits:
        features = extractor.read(exit, pictures)
        head = trainer.fit(features, parts.head, SKLEARN_PENALTY, ~validates)
        outcomes.append(Outcomes.of(head.scores(features[validates]), rule.confidence))
    tested = (labels[validates], groups[validates])
    evidence = Evidence(*tested, outcomes[-1].answers, outcomes, True, altered=altered)
    penalties = dict.fromkeys(exits, SKLEARN_PENALTY)
    return Choice(
        exits,
        [0] * len(exits),
        exits[-1],
        penalties,
        evidence,
        rows[validates],
        trainer,
        labels,
    )
