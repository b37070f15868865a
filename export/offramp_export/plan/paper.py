"""--method paper: steps 2 to 12 of Fig. 1 in Savchenko (2020). The refit of step 13 is common."""

from dataclasses import replace

import numpy as np

from offramp_calibrate.evidence import Evidence, Outcomes
from offramp_calibrate.heads import SKLEARN_PENALTY
from offramp_export.plan.candidates import spaced_exits
from offramp_export.plan.fitting import Choice
from offramp_export.plan.job import Job


def choose_as_paper(job: Job) -> Choice:
    request, split = job.request, job.split
    named = job.named or spaced_exits(job.backbones[-1], request.poolings[0])
    exits = [exit.in_precision(request.precision.replace("auto", "fp32")) for exit in named]
    job.features.extract(exits, split.pictures)

    trainer = replace(job.trainer(split), balanced=False, scaling=request.scaling)
    validates, outcomes = ~split.first_half(request.seed), []  # delta = 0.5
    for exit in exits:
        features = job.features.of(exit, split.pictures)
        head = trainer.fit(features, request.head, SKLEARN_PENALTY, ~validates)
        outcomes.append(Outcomes.of(head.scores(features[validates]), request.rule.confidence))
    tested = split.labels[validates], split.groups[validates]
    evidence = Evidence(*tested, outcomes[-1].answers, outcomes, True, altered=split.are_altered)
    blends, penalties = dict.fromkeys(exits, 0), dict.fromkeys(exits, SKLEARN_PENALTY)
    return Choice(blends, exits[-1], evidence, np.flatnonzero(validates), trainer, penalties)
