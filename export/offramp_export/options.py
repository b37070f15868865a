"""Everything that can be asked of an export, and the checks that need no network."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from offramp.errors import UsageError
from offramp.images import Fit
from offramp_calibrate.heads import HEADS, LS_SVM
from offramp_calibrate.rules import RULES
from offramp_calibrate.settings import check_alpha
from offramp_export.preprocessing import PRESETS


class Method(NamedTuple):
    head: str
    rule: str
    precision: str
    pooling: str


METHODS = {
    "auto": Method(LS_SVM, "harms", "auto", "grid"),
    "paper": Method("linear-svm", "benjamini-hochberg", "fp32", "average"),
}

CHOICES: dict[str, Sequence[str]] = {
    "method": list(METHODS),
    "head": list(HEADS),
    "rule": list(RULES),
    "precision": ["auto", "fp32", "fp16", "int8"],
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
    precision: str | None = None
    seed: int = 0
    unlabelled: str | os.PathLike[str] | None = None
    keep_head: bool = False
    classes: str | os.PathLike[str] | None = None
    min_size: int = 64

    preprocess: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    channel_order: str | None = None
    fit: Fit = "squash"
    input_size: int | str | tuple[int, int] | None = None

    device: str = "auto"
    threads: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise UsageError(
                    f"{name} is one of {', '.join(choices)}, not {getattr(self, name)!r}."
                )
        if self.seed < 0:
            raise UsageError(f"The seed cannot be negative, as {self.seed} is.")
        if self.classes is not None and not self.keep_head:
            raise UsageError(
                "--classes names the outputs of your classifier; it needs --keep-head."
            )
        if self.method == "paper" and (self.keep_head or self.unlabelled is not None):
            raise UsageError(
                "--method paper needs labels: it takes no --keep-head or --unlabelled."
            )

    @property
    def parts(self) -> Method:
        """The method, with the parts that were given in place of its own."""
        given: dict[str, Any] = {"head": self.head, "rule": self.rule, "precision": self.precision}
        return METHODS[self.method]._replace(
            **{key: value for key, value in given.items() if value}
        )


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
