"""Everything that can be asked of an export, and the checks that need no network."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple, get_args

import numpy as np

from offramp.errors import UsageError
from offramp.images.filters import Interpolation
from offramp.images.framing import Fit
from offramp_calibrate.classifiers import HEADS, LS_SVM
from offramp_calibrate.floors import FloorSpecs
from offramp_calibrate.rules import RULES
from offramp_calibrate.scaling import SCALINGS
from offramp_calibrate.settings import check_alpha
from offramp_export.backbones.preprocessing import PRESETS
from offramp_export.backbones.specs import is_named
from offramp_export.backbones.tuning import Schedule
from offramp_export.lanes.pooling import CHOSEN_POOLINGS
from offramp_export.plan.request import Request


class Method(NamedTuple):
    head: str
    rule: str
    precision: str
    poolings: tuple[str, ...]


METHODS = {
    "auto": Method(LS_SVM, "harms", "auto", CHOSEN_POOLINGS),
    "paper": Method("linear-svm", "benjamini-hochberg", "fp32", ("global-average",)),
}

DEFAULT_REJECT_SHARE = 0.05
SizeSpec = int | str | tuple[int, int]

CHOICES: dict[str, Sequence[str]] = {
    "method": list(METHODS),
    "head": list(HEADS),
    "rule": list(RULES),
    "precision": ["auto", "fp32", "fp16", "int8"],
    "pooling": CHOSEN_POOLINGS,
    "scaling": SCALINGS,
    "preprocess": list(PRESETS),
    "channel_order": ["rgb", "bgr"],
    "fit": get_args(Fit.__value__),
    "interpolation": get_args(Interpolation.__value__),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is the `offramp export` option of the same name."""

    alpha: float = 0.01
    max_ms: float | None = None
    min_recall: FloorSpecs = ()
    holdout: float | None = None
    exits: str | Sequence[str] | None = None
    method: str = "auto"
    head: str | None = None
    rule: str | None = None
    threshold: float | None = None
    precision: str | None = None
    pooling: str | None = None
    scaling: str | None = None
    seed: int = 0
    unlabelled: str | os.PathLike[str] | None = None
    include: str | Sequence[str] = ()
    keep_head: bool = False
    classes: str | os.PathLike[str] | None = None
    min_size: int = 64

    reject: bool = False
    reject_share: float | None = None

    fine_tune: bool = False
    frozen_epochs: int = 5
    epochs: int = 10
    learning_rate: float = 0.001

    # Each of these is one value, or a list of one for each backbone, with None for a gap.
    preprocess: str | list[str] | None = None
    mean: Sequence[float] | list[Sequence[float]] | None = None
    std: Sequence[float] | list[Sequence[float]] | None = None
    channel_order: str | list[str] | None = None
    input_size: SizeSpec | list[SizeSpec] | None = None
    fit: Fit | None = None
    crop_fraction: float | None = None
    interpolation: Interpolation | None = None
    white: float | None = None

    device: str = "auto"
    threads: int | None = None
    batch_size: int | None = None
    profile: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        for name, choices in CHOICES.items():
            if wrong := [value for value in self._values(name) if value not in (None, *choices)]:
                raise UsageError(f"{name} is one of {', '.join(choices)}, not {wrong[0]!r}.")
        problem = next((message for wrong, message in self._problems() if wrong), None)
        if problem:
            raise UsageError(problem)

    def _problems(self) -> list[tuple[bool, str]]:
        is_paper = self.method == "paper"
        common = [name for name, rule in RULES.items() if rule.is_common]
        tuning = ("frozen_epochs", "epochs", "learning_rate")
        return [
            (
                self.max_ms is not None and not self.max_ms > 0,
                f"--max-ms is a number of milliseconds above 0, not {self.max_ms}.",
            ),
            (
                is_paper and self.max_ms is not None,
                "--method paper searches for no plan, so it cannot keep to --max-ms.",
            ),
            (
                self.white is not None and not 0 < self.white < math.inf,
                f"--white is the value of a white pixel, such as 4095, not {self.white}.",
            ),
            (
                self.crop_fraction is not None and not 0.25 <= self.crop_fraction <= 1,
                f"--crop-fraction is from 0.25 to 1, as in 0.875, not {self.crop_fraction}.",
            ),
            (
                self.holdout is not None and not 0 < self.holdout < 1,
                f"--holdout is a share between 0 and 1, such as 0.2, not {self.holdout}.",
            ),
            (self.seed < 0, f"The seed cannot be negative, as {self.seed} is."),
            (
                self.classes is not None and not self.keep_head,
                "--classes names the outputs of your classifier; it needs --keep-head.",
            ),
            (
                is_paper and (self.keep_head or self.unlabelled is not None),
                "--method paper needs labels: it takes no --keep-head or --unlabelled.",
            ),
            (
                is_paper and self.profile is not None,
                "--method paper searches for no plan, so it has no use for --profile.",
            ),
            (not is_paper and self.scaling is not None, "--scaling goes with --method paper."),
            (
                self.threshold is not None
                and not (self.rule in common and math.isfinite(self.threshold)),
                f"--threshold is a number, for --rule {'|'.join(common)}.",
            ),
            (
                self.reject_share is not None and not 0 < self.reject_share < 1,
                f"--reject-share is between 0 and 1 (0.05 is 5%), not {self.reject_share}.",
            ),
            (
                self.fine_tune and self.keep_head,
                "--fine-tune would change the classifier that --keep-head keeps. Choose one.",
            ),
            (
                not self.fine_tune and any(getattr(self, x) != getattr(Options, x) for x in tuning),
                "--frozen-epochs, --epochs and --learning-rate need --fine-tune.",
            ),
            (
                self.frozen_epochs < 0 or self.epochs < 1 or not 0 < self.learning_rate < math.inf,
                "--epochs and --learning-rate must be positive, and --frozen-epochs at least 0.",
            ),
        ]

    @property
    def request(self) -> Request:
        """The method, with the parts that were given, or that the rule brings, in their place."""
        method = METHODS[self.method]
        rule = RULES[name := self.rule or method.rule]
        rejects = self.reject or self.reject_share is not None
        # Layout helps to notice an image of no class, which the user's images cannot show.
        for_rejecting = "grid" if rejects and "grid" in method.poolings else None
        pooling = rule.pooling or self.pooling or for_rejecting
        usual_share = DEFAULT_REJECT_SHARE if self.reject and rule.promises else None
        return Request(
            method=self.method,
            head=self.head or rule.head or method.head,
            rule_name=name if self.threshold is None else f"{name}={self.threshold}",
            precision=self.precision or method.precision,
            poolings=(pooling,) if pooling else method.poolings,
            scaling=self.scaling or SCALINGS[0],
            alpha=self.alpha,
            max_ms=self.max_ms or math.inf,
            seed=self.seed,
            min_size=self.min_size,
            rejects=rejects,
            reject_share=self.reject_share or usual_share,
        )

    def for_each(self, name: str, specs: Sequence[str]) -> list[Any]:
        """A preprocessing option's value for each backbone.

        Named backbones bring their own, so it is for the files alone unless there are none, or
        unless it is given for every backbone.
        """
        values = self._values(name)
        files = [index for index, spec in enumerate(specs) if not is_named(spec)]
        takers = files if files and len(values) != len(specs) else range(len(specs))
        if len(values) not in (0, 1, len(takers)):
            raise UsageError(
                f"--{name.replace('_', '-')} is given {len(values)} times. Give it once for all "
                "backbone files, or once for each, in the order of --backbone."
            )
        given = dict(zip(takers, cycle(values)))
        return [given.get(index) for index in range(len(specs))]

    def _values(self, name: str) -> list[Any]:
        value = getattr(self, name)
        is_one_vector = (
            name in ("mean", "std") and value is not None and len(value) and np.isscalar(value[0])
        )
        if value is None or (isinstance(value, list) and not is_one_vector):
            return value or []
        return [value]

    @property
    def chooses_size(self) -> bool:
        """Whether sizes above the backbones' own may be tried."""
        is_settled = self.input_size or self.profile or self.fine_tune
        return self.method != "paper" and not is_settled

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.frozen_epochs, self.epochs, self.learning_rate, self.seed)


def parse_size(size: SizeSpec | None) -> tuple[int, int] | None:
    """Read N or HxW."""
    if size is None:
        return None
    sides = (
        [str(side) for side in size] if isinstance(size, tuple) else str(size).lower().split("x")
    )
    if len(sides) > 2 or not all(side.isdecimal() and 0 < int(side) <= 8192 for side in sides):
        raise UsageError(f"--input-size is N or HEIGHTxWIDTH, as in 224 or 192x256, not {size!r}.")
    return int(sides[0]), int(sides[-1])
