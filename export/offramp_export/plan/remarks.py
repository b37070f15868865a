"""What the user might have expected of a plan, and why it is otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from offramp_export.backbones.backbone import Backbone
from offramp_export.lanes.exits import Exit
from offramp_export.plan.survey import FastPrecision
from offramp_export.plan.task import Task


def why_in_fp32(
    exits: Sequence[Exit], faster: Mapping[Backbone, FastPrecision], task: Task
) -> Iterator[str]:
    """A sentence for each backbone that is faster in another precision, and runs without it."""
    lanes = list(dict.fromkeys(exit.lane for exit in exits))
    for backbone, fast in faster.items():
        own = [lane for lane in lanes if lane.backbone is backbone]
        slow = [lane for lane in own if replace(lane, precision=fast.name) not in own]
        if not slow:
            continue
        if slow[-1] != lanes[-1]:
            cause = "the search found no faster plan that makes up for that"
        elif task.classifier:
            cause = "your classifier has the last word as it is"
        else:
            cause = "no faster plan with it can be shown to keep alpha on these images"
        name, sides = fast.name.upper(), " and ".join(str(min(lane.size)) for lane in slow)
        yield (
            f"{backbone.name} stays in FP32 at {sides} px, though {name} is {fast.speed_up:.1f} "
            f"times as fast: {name} changed {fast.changed:.1%} of a sample's answers, and {cause}."
        )
