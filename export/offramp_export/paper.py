"""--method paper: steps 2 to 12 of Fig. 1 in Savchenko (2020). The refit of step 13 is common."""

import numpy as np

from offramp_calibrate.evidence import Evidence, Outcomes
from offramp_calibrate.heads import SKLEARN_PENALTY, Trainer
from offramp_calibrate.rules import RULES
from offramp_export.candidates import in_precisions
from offramp_export.cuts import evenly_spaced
from offramp_export.exits import Exit
from offramp_export.jobs import Choice, Job

_DEFAULT_DEPTHS = (0.6, 0.8, 1.0)


def choose_as_paper(job: Job) -> Choice:
    extractor, pictures, labels = job.extractor, job.pictures, job.labels
    backbone, parts = extractor.backbone, job.options.parts
    spaced = [Exit(cut, backbone.size) for cut in evenly_spaced(backbone.cuts, _DEFAULT_DEPTHS)]
    exits = in_precisions(job.named or spaced, [parts.precision.replace("auto", "fp32")])
    extractor.extract(exits, pictures)

    alone = np.arange(len(labels))
    trainer = Trainer(labels, alone, len(job.classes), balanced=False, seed=job.options.seed)
    validates = trainer.folds(2) == 1  # stratified, with delta = 0.5
    outcomes = []
    for exit in exits:
        features = extractor.read(exit, pictures)
        head = trainer.fit(features, parts.head, SKLEARN_PENALTY, ~validates)
        outcomes.append(Outcomes.of(head.scores(features[validates]), RULES[parts.rule].confidence))
    evidence = Evidence(labels[validates], alone[validates], outcomes[-1].answers, outcomes, True)
    penalties = dict.fromkeys(exits, SKLEARN_PENALTY)
    return Choice(exits, [False] * len(exits), exits[-1], penalties, evidence, trainer, labels)
