"""What backbones' parts cost on one machine, so that a plan can be made for it on another."""

import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from offramp.devices.choosing import Device
from offramp.devices.executors import Scores, open_executor
from offramp.devices.timing import Steps, time_steps
from offramp.errors import DataError, UsageError
from offramp.files import raise_if_forbidden, writing
from offramp.format.metadata import Side, known_image
from offramp.progress import track

KIT_INDEX = "kit.json"
FAST_PRECISION = {"cpu": "int8", "cuda": "fp16"}

Positive = Annotated[int, msgspec.Meta(gt=0)]
Milliseconds = Annotated[float, msgspec.Meta(ge=0)]
Graphs = Sequence[Path | bytes]


class Part(msgspec.Struct, frozen=True):
    """A stage: the backbone from the cut before to this one, and a head."""

    work: float  # the share of the backbone's multiplications up to its end
    width: Positive  # of its features
    milliseconds: Milliseconds = 0  # a batch


class TimedLane(msgspec.Struct, frozen=True):
    """A backbone at one size and precision."""

    size: tuple[Side, Side]
    precision: Annotated[str, msgspec.Meta(pattern="^(fp32|fp16|int8)$")]
    parts: Annotated[tuple[Part, ...], msgspec.Meta(min_length=1)]
    milliseconds: Milliseconds = 0  # a batch, with all the parts as one stage
    backbone: str = ""
    architecture: str = ""  # a digest that other weights in the same network leave as it is
    files: str = ""  # how the names of its files in a kit start


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    """A kit's index is a profile that has no times yet."""

    profile_format: Literal[1]
    backbone: str = ""  # release 0.1 gave these two once, for all its lanes
    architecture: str = ""
    image_size: tuple[Side, Side]
    batchable: bool
    head_rows: Positive
    lanes: tuple[TimedLane, ...]
    machine: str | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    threads: Positive = 1
    batch_size: Positive = 1
    upload_milliseconds: Milliseconds = 0  # a batch; no lane's time includes it

    @property
    def summary(self) -> str:
        return f"{self.machine}, {self.device}, {self.threads} threads, batch {self.batch_size}"


def read_profile(path: Path) -> Profile:
    try:
        profile = msgspec.json.decode(path.read_bytes(), type=Profile)
    except msgspec.MsgspecError as error:
        raise DataError(f"{path} is damaged, or is not an Offramp profile: {error}") from error
    shared = {"backbone": profile.backbone, "architecture": profile.architecture}
    lanes = (lane if lane.architecture else replace(lane, **shared) for lane in profile.lanes)
    return replace(profile, lanes=tuple(lanes))


def write_profile(path: Path, profile: Profile) -> None:
    with writing(path.resolve()) as draft:
        draft.write_bytes(msgspec.json.encode(profile) + b"\n")


def kit_files(kit: Path, lane: TimedLane) -> list[Path]:
    """A graph for each part, and then one of the whole lane."""
    names = [*range(1, len(lane.parts) + 1), "whole"]
    return [kit / f"{lane.files}{min(lane.size)}_{lane.precision}_{name}.onnx" for name in names]


def profile_kit(kit: Path, device: Device) -> Profile:
    if not (kit / KIT_INDEX).is_file():
        raise_if_forbidden(kit / KIT_INDEX)
        raise UsageError(f"{kit} is not a kit. Give the folder that `offramp kit` wrote.")
    index = read_profile(kit / KIT_INDEX)
    lanes = [x for x in index.lanes if x.precision in ("fp32", FAST_PRECISION[device.kind])]
    try:
        # One lane at a time, since a small machine could not hold them all.
        return time_lanes(
            replace(index, lanes=tuple(lanes)), partial(kit_files, kit), device, False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise DataError(f"{kit} does not run here. Was all of it copied? {error}") from error


def time_lanes(
    blank: Profile, graphs_of: Callable[[TimedLane], Graphs], device: Device, together: bool
) -> Profile:
    """`graphs_of` is as `kit_files`. Lanes timed `together` take turns, so noise hits them all."""
    batch_size = device.batch_size if blank.batchable else 1
    device = Device(device.kind, device.threads, batch_size)

    def chains_of(lane: TimedLane) -> list[Steps]:
        """Its parts and then its whole, which for a lane of one part are the same."""
        *parts, whole = graphs_of(lane)
        plans = [parts, [whole]] if len(parts) > 1 else [parts]
        return [chain(plan, blank.image_size, device) for plan in plans]

    laps: list[list[list[float]]] = []
    turns = [blank.lanes] if together else [(lane,) for lane in blank.lanes]
    for lanes in track(turns, "Timing", len(turns)):
        by_lane = [chains_of(lane) for lane in lanes]
        results = iter(time_steps([each for chains in by_lane for each in chains], seconds=1))
        laps += ([next(results) for _ in chains] for chains in by_lane)
        del by_lane  # its sessions, before the next lane's are opened
    timed = (
        replace(
            lane,
            parts=tuple(
                replace(p, milliseconds=t) for p, t in zip(lane.parts, own[0], strict=True)
            ),
            milliseconds=own[-1][0],
        )
        for lane, own in zip(blank.lanes, laps, strict=True)
    )
    return replace(
        blank,
        lanes=tuple(timed),
        machine=f"{platform.system()} {platform.machine()}",
        device=device.kind,
        threads=device.threads,
        batch_size=batch_size,
        upload_milliseconds=_time_upload(blank.image_size, device) if device.kind == "cuda" else 0,
    )


def _time_upload(image_size: tuple[int, int], device: Device) -> float:
    from offramp.devices.cuda.uploads import start_upload

    images = [known_image(image_size)] * device.batch_size

    def steps() -> Iterator[object]:
        yield start_upload(images, device.kind).result()

    return time_steps([steps], seconds=0.1)[0][0]


def chain(graphs: Graphs, image_size: tuple[int, int], device: Device) -> Steps:
    """One batch through the stages of one lane.

    A plan uploads an image once, however many lanes it has, so that is left out. Rows are handed
    over in reverse, so that a GPU moves and gathers them as it must do with survivors.
    """
    executor = open_executor(graphs, device, always_full=True)
    images = executor.upload([known_image(image_size)] * device.batch_size)

    def steps() -> Iterator[object]:
        rows = images
        earlier: list[Scores] = []
        for stage in range(len(graphs)):
            scores, _, rows = executor.run(stage, rows[::-1], earlier)
            earlier = list(scores)
            yield stage

    return steps
