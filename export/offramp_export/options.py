"""Everything that can be asked of an export, and the checks that need no network."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from offramp.errors import UsageError
from offramp.images.reading import Fit
from offramp_calibrate.classifiers import HEADS, LS_SVM
from offramp_calibrate.rules import RULES, rule_named
from offramp_calibrate.scaling import SCALINGS
from offramp_calibrate.settings import check_alpha
from offramp_export.backbones.preprocessing import PRESETS


class Method(NamedTuple):
    head: str
    rule: str
    precision: str
    pooling: str
    scaling: str = SCALINGS[0]


METHODS = {
    "auto": Method(LS_SVM, "harms", "auto", "grid"),
    "paper": Method("linear-svm", "benjamini-hochberg", "fp32", "average"),
}

DEFAULT_REJECT_SHARE = 0.05

CHOICES: dict[str, Sequence[str]] = {
    "method": list(METHODS),
    "head": list(HEADS),
    "rule": list(RULES),
    "precision": ["auto", "fp32", "fp16", "int8"],
    "scaling": SCALINGS,
    "preprocess": list(PRESETS),
    "channel_order": ["rgb", "bgr"],
    "fit": get_args(Fit),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is the `offramp export` option of the same name."""

    alpha: float = 0.01
    exits: str | Sequence[str] | None = None
    method: str = "auto"
    head: str | None = None
    rule: str | None = None
    threshold: float | None = None
    precision: str | None = None
    scaling: str | None = None
    seed: int = 0
    unlabelled: str | os.PathLike[str] | None = None
    keep_head: bool = False
    classes: str | os.PathLike[str] | None = None
    min_size: int = 64

    reject: bool = False
    reject_share: float | None = None

    fine_tune: bool = False
    frozen_epochs: int = 5
    epochs: int = 10
    learning_rate: float = 0.001

    preprocess: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    channel_order: str | None = None
    fit: Fit = "squash"
    input_size: int | str | tuple[int, int] | None = None

    device: str = "auto"
    threads: int | None = None
    batch_size: int | None = None
    profile: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise UsageError(
                    f"{name} is one of {', '.join(choices)}, not {getattr(self, name)!r}."
                )
        problem = next((message for wrong, message in self._problems() if wrong), None)
        if problem:
            raise UsageError(problem)

    def _problems(self) -> list[tuple[bool, str]]:
        is_paper = self.method == "paper"
        common = [name for name, rule in RULES.items() if rule.is_common]
        tuning = ("frozen_epochs", "epochs", "learning_rate")
        return [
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
    def parts(self) -> Method:
        """The method, with the parts that were given, or that the rule brings, in their place."""
        rule = RULES[self.rule or METHODS[self.method].rule]
        given: dict[str, Any] = {
            "head": self.head or rule.head,
            "rule": self.rule if self.threshold is None else f"{self.rule}={self.threshold}",
            "precision": self.precision,
            "pooling": rule.pooling,
            "scaling": self.scaling,
        }
        return METHODS[self.method]._replace(
            **{key: value for key, value in given.items() if value}
        )

    @property
    def rejects(self) -> bool:
        return self.reject or self.reject_share is not None

    @property
    def refused_share(self) -> float | None:
        """None if nothing is rejected, or if the rule has a threshold for the last exit."""
        by_default = self.reject and rule_named(self.parts.rule).promises
        return self.reject_share or (DEFAULT_REJECT_SHARE if by_default else None)


def parse_size(size: int | str | tuple[int, int] | None) -> tuple[int, int] | None:
    """Read N or HxW."""
    if size is None:
        return None
    sides = (
        [str(side) for side in size] if isinstance(size, tuple) else str(size).lower().split("x")
    )
    if len(sides) > 2 or not all(side.isdecimal() and 0 < int(side) <= 8192 for side in sides):
        raise UsageError(f"--input-size is N or HEIGHTxWIDTH, as in 224 or 192x256, not {size!r}.")
    return int(sides[0]), int(sides[-1])
