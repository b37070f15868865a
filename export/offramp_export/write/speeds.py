"""Time a finished chain beside the whole network and the user's other choices, in one run."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from offramp.cascade import stages_to_run
from offramp.devices.executors import Executor
from offramp.devices.timing import time_steps
from offramp.format.metadata import MenuRow, StageInfo
from offramp_export.lanes.exits import Lane, whole
from offramp_export.plan.fitting import FittedPlan
from offramp_export.plan.rehearsing import Route, with_blank_heads


def with_speeds(
    stages: Sequence[StageInfo], plan: FittedPlan, executor: Executor
) -> tuple[StageInfo, ...]:
    job, choice, run = plan.job, plan.choice, [index for index, *_ in stages_to_run(stages)]
    size, device, first = job.networks.pixels.size, job.device, stages[0]
    own = Route([plan.exits[index] for index in run], [stages[index].share for index in run])
    uncut = Route([whole(Lane.native(choice.reference.backbone), "global-average")], [1])
    others = with_blank_heads(job, [uncut, *(each.route for each in choice.alternatives)])
    rehearsals = [own.on(executor, run), *others]
    every = Route(plan.exits, [0] * len(stages)).on(executor, range(len(stages)))
    streams, counts = zip(*(each.stream(size, device) for each in rehearsals), strict=True)
    paths = [each.slowest_path(size, device) for each in (every, *others[1:])]
    laps = time_steps([*streams, *paths], seconds=1)

    mean, baseline, *means = (lap / count for (lap,), count in zip(laps, counts, strict=False))
    by_stage, *by_path = (
        np.divide(each, device.batch_size).tolist() for each in laps[len(counts) :]
    )
    accuracy = choice.evidence.reference_accuracy
    menu = [
        MenuRow(name, accuracy + gain, time, max(sum(path), time) if path[1:] else time)
        for (name, _, gain), time, path in zip(choice.alternatives, means, by_path, strict=True)
    ]
    worst = max(mean, sum(by_stage[index] for index in run))
    row = MenuRow(f"--alpha {first.alpha:g} (this model)", first.estimated_accuracy, mean, worst)
    menu = sorted([row, *menu], key=lambda each: each.name) if menu else []
    origin = replace(
        first.origin, backbone_milliseconds=baseline, model_milliseconds=mean, menu=tuple(menu)
    )
    return tuple(
        replace(stage, origin=origin, milliseconds=lap)
        for stage, lap in zip(stages, by_stage, strict=True)
    )
