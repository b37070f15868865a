"""What is run for each table and figure, and what the paper found."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.backbones import INCEPTION
from benchmarks.cases import Case
from benchmarks.headline import CASES
from benchmarks.paper.runs import Run

ADAPTIVE = "benjamini-hochberg"
SIZES = (2, 5, 10, 20, 30)  # training images a class, in the figures
_THRESHOLDS = (ADAPTIVE, "fixed", "flat")

Published = tuple[float, float] | None
"""Macro accuracy in percent, and milliseconds on the author's GPU."""


class Default(NamedTuple):
    """Offramp's default method, under its name in `benchmarks.headline`."""

    name: str
    case: Case


class Row(NamedTuple):
    label: str
    run: Run | Default
    cell: str | None = None
    published: Published = None


class Table(NamedTuple):
    title: str
    note: str
    rows: Sequence[Row]


def _singles(label: str, run: Run, published: Sequence[Published]) -> list[Row]:
    exits = str(run.case.exits).split(",")
    return [
        Row(f"{label}, {exit}", run, f"exit {number}", figures)
        for number, (exit, figures) in enumerate(zip(exits, published, strict=True), 1)
    ]


def _cascades(run: Run, fixed: Published, adaptive: Published) -> list[Row]:
    return [
        Row("Fixed threshold (0.06)", run, "fixed", fixed),
        Row("Adaptive threshold (Eq. 4)", run, ADAPTIVE, adaptive),
        Row("The author's flat rule", run, "flat"),
    ]


def _default(name: str, case: Case | None = None) -> Row:
    return Row("**Offramp's default method**", Default(name, case or CASES[name]))


_INCEPTION = Case("caltech", 30, INCEPTION, "block17_17_ac,block8_5_ac,last")
_SVM = Run(_INCEPTION, rules=_THRESHOLDS)
_SVM_EXITS = [(91.35, 26.46), (94.80, 35.14), (90.75, 39.72)]
_SVM_CASCADES = (95.16, 31.04), (94.54, 27.79)

TABLE_1 = Table(
    "Table I, pre-trained: InceptionResNetV2 on Caltech-101",
    "At 299 px, with standardised and L2-normalised features. The paper's LR is a Keras layer "
    "after five epochs; here it is scikit-learn's, fitted to convergence.",
    [
        *_singles(
            "LR", Run(_INCEPTION, "logistic"), [(3.87, 26.12), (44.23, 34.98), (39.45, 39.56)]
        ),
        *_singles(
            "RF", Run(_INCEPTION, "random-forest"), [(84.04, 30.14), (89.02, 38.85), (73.86, 40.11)]
        ),
        *_singles("Linear SVM", _SVM, _SVM_EXITS),
        *_cascades(_SVM, *_SVM_CASCADES),
        _default("inception"),
    ],
)

# Without the L2 norm, LinearSVC converges too slowly on 102 classes to be measured.
VARIANTS = [
    Run(case, rules=_THRESHOLDS, scaling=scaling, timed=False)
    for case in (_INCEPTION, _INCEPTION._replace(size=224, tested=15))
    for scaling in ("standard-l2", "l2")
]
VARIANTS[0] = _SVM
VARIANTS_PUBLISHED = [figures[0] for figures in (*_SVM_EXITS, *_SVM_CASCADES)]


def curves(each: int) -> list[Row]:
    """One point of each line in Figs. 3 and 4, which the paper gives in numbers only at 30."""
    case = _INCEPTION._replace(each=each)
    svm, second = Run(case, rules=_THRESHOLDS), "block8_5_ac"
    return [
        *_singles("Linear SVM", svm, _SVM_EXITS),
        *(
            Row(f"{label}, {second}", Run(case, head, only=second), "exit 1")
            for label, head in (("RBF SVM", "rbf-svm"), ("k-NN", "knn"))
        ),
        Row(f"RF, {second}", Run(case, "random-forest", only=second), "exit 1", (89.02, 38.85))
        if each < 30
        else Row(f"RF, {second}", Run(case, "random-forest"), "exit 2", (89.02, 38.85)),
        Row("The paper's cascade", svm, ADAPTIVE, _SVM_CASCADES[1]),
    ]


def _fine_tuned(
    title: str, exits: str, published: Sequence[Published], last: Sequence[Row]
) -> Table:
    case = Case("caltech", 30, "resnet18", exits, size=128, classes=25, fine_tune=True)
    svm, logistic = Run(case, rules=_THRESHOLDS), Run(case, "logistic", ("cascaded",))
    return Table(
        f"Table I, fine-tuned: {title}",
        "Not the paper's setting, which two cores cannot train: ResNet-18 at 128 px on 25 random "
        "classes of Caltech-101, beside the paper's InceptionResNetV2 on all 102. Half of the "
        "training images tune the network, and the others set thresholds.",
        [
            *_singles("LR", logistic, published[:3]),
            *_singles("RF", Run(case, "random-forest"), published[3:6]),
            *_singles("Linear SVM", svm, published[6:9]),
            Row("BranchyNet", Run(case, "logistic", ("branchynet",)), "branchynet"),
            Row("Cascaded inference", logistic, "cascaded", published[9]),
            Row("CDL", Run(case, "logistic", ("cdl",)), "cdl", published[10]),
            *_cascades(svm, *published[11:]),
            Row(
                "Eq. 4 without fine-tuning",
                svm._replace(case=case._replace(fine_tune=False)),
                ADAPTIVE,
            ),
            *last,
        ],
    )


_SMALL = Case("caltech", 30, "resnet18", size=128, classes=25)
_SMALL_DEFAULTS = [
    _default("resnet18-tuned", _SMALL._replace(fine_tune=True)),
    _default("resnet18-small", _SMALL)._replace(label="The default method without fine-tuning"),
]
FINE_TUNED = [
    _fine_tuned(
        "late exits",
        "stack2_block0_out,stack2_block1_out,last",
        [(10.75, 25.71), (88.47, 34.39), (84.41, 41.20), (87.92, 29.55), (91.42, 38.14),
         (90.91, 40.11), (92.82, 25.82), (95.04, 34.51), (91.04, 41.44), (87.48, 32.22),
         (87.12, 31.79), (95.32, 29.18), (95.19, 27.25)],
        _SMALL_DEFAULTS,
    ),
    _fine_tuned(
        "an early first exit",
        "stack0_block0_out,stack2_block1_out,last",
        [(9.58, 4.17), (62.97, 34.81), (91.35, 39.90), (39.47, 7.89), (90.87, 38.38),
         (89.42, 43.48), (58.66, 4.28), (94.59, 34.93), (89.15, 40.02), (80.31, 34.83),
         (81.31, 35.18), (93.21, 26.18), (94.22, 23.57)],
        _SMALL_DEFAULTS,
    ),
]  # fmt: skip


def _efficientnet(title: str, case: Case, published: Sequence[Published], default: str) -> Table:
    svm, between = Run(case, rules=_THRESHOLDS), [None] * (str(case.exits).count(",") - 1)
    return Table(
        f"Table IV: EfficientNet-B0 on {title}",
        "The paper's figures are for EfficientNet-B7, and its dogs are all 120 breeds.",
        [
            *_singles("RF", Run(case, "random-forest"), [published[0], *between, published[1]]),
            *_singles("Linear SVM", svm, [published[2], *between, published[3]]),
            *_cascades(svm, *published[4:]),
            _default(default, case._replace(exits=None)),
        ],
    )


TABLE_4 = [
    _efficientnet(
        "Caltech-101",
        Case("caltech", 30, "efficientnet_b0", "block6b_add,block6d_add,last"),
        [(60.10, 176.47), (91.40, 215.18), (82.12, 172.72), (95.24, 211.63), (92.07, 178.71),
         (94.49, 181.91)],
        "efficientnet",
    ),
    _efficientnet(
        "the terriers",
        Case("terriers", 60, "efficientnet_b0", "block7a_project_bn,last"),
        [(86.75, 205.87), (92.80, 215.06), (86.82, 198.03), (93.41, 207.40), (90.53, 200.27),
         (92.99, 202.18)],
        "efficientnet-terriers",
    ),
]  # fmt: skip

PARTS: dict[str, list[Run | Default]] = {
    "table-1": [row.run for row in TABLE_1.rows],
    "variants": [*VARIANTS],
    "figures": [row.run for each in SIZES for row in curves(each)],
    "fine-tuned": [row.run for row in FINE_TUNED[0].rows],
    "fine-tuned-early": [row.run for row in FINE_TUNED[1].rows],
    "table-4": [row.run for table in TABLE_4 for row in table.rows],
}
