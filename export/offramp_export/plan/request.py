"""What an export is asked for, as far as the plan and the model depend on it."""

from dataclasses import dataclass

from offramp_calibrate.rules import Rule, rule_named


@dataclass(frozen=True, kw_only=True)
class Request:
    """The user's options, with the method's defaults filled in."""

    method: str
    head: str
    rule_name: str
    precision: str  # or "auto"
    poolings: tuple[str, ...]  # to choose from
    scaling: str
    alpha: float
    max_ms: float  # on the slowest path
    seed: int
    min_size: int
    rejects: bool
    reject_share: float | None  # None if the rule has a threshold for the last exit, or none does

    @property
    def rule(self) -> Rule:
        return rule_named(self.rule_name)
