"""Machines whose speed a test chooses, so that no plan depends on the one that runs the test."""

import numpy as np
from msgspec.structs import replace


def timed_by_work(profile, whole_time):
    """Time follows work exactly, and a head costs nothing. `whole_time` gives a lane's."""

    def timed(lane):
        whole, works = whole_time(lane), np.diff([0, *(part.work for part in lane.parts)]).tolist()
        parts = (
            replace(x, milliseconds=whole * work) for x, work in zip(lane.parts, works, strict=True)
        )
        return replace(lane, parts=tuple(parts), milliseconds=whole)

    return replace(profile, lanes=tuple(map(timed, profile.lanes)))


def usual_time(lane):
    """INT8 and FP16 pay, though not by so much that export stops trying FP32."""
    return lane.size[0] * lane.size[1] / 96**2 / (3 if lane.precision == "fp32" else 4.5)
