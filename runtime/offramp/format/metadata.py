"""What a stage file says about itself and its model. Each field is one ONNX metadata entry."""

from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from offramp.images.depth import White
from offramp.images.filters import Interpolation
from offramp.images.framing import Fit, Framing
from offramp.images.reading import ImageSource, read_image

FORMAT_VERSION = 2

Side = Annotated[int, msgspec.Meta(gt=0, le=8192)]


class Recipe(msgspec.Struct, frozen=True):
    """How a picture becomes the backbone's input.

    The host resizes to `height` × `width` as `framing` says. The stage's graph does the rest: it
    reorders the channels to `colours`, then computes (pixel in 0..255 − mean) / std.
    """

    height: Side
    width: Side
    mean: tuple[float, ...]
    std: tuple[float, ...]
    colours: str = "rgb"  # or "bgr", or "grey"
    fit: Fit = "squash"
    white: White = "guess"  # of pixels that have more than 8 bits
    crop_fraction: float | None = None
    interpolation: Interpolation = "bicubic"

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def framing(self) -> Framing:
        return Framing(self.fit, self.crop_fraction, self.interpolation)

    def read(self, source: ImageSource, bgr: bool = False) -> NDArray[np.uint8]:
        """The host's part."""
        return read_image(source, self.size, self.framing, self.white, bgr)


class MenuRow(msgspec.Struct, frozen=True):
    """A model that the same images would give."""

    name: str
    accuracy: float  # out of fold
    mean_milliseconds: float
    worst_milliseconds: float


class Floor(msgspec.Struct, frozen=True):
    """At least `recall` of these classes' images must get one of their labels."""

    classes: tuple[str, ...]
    recall: float
    # Out of fold. A false alarm is an image of another class that gets one of these labels.
    estimated_recall: float = 0
    false_alarms: float = 0
    false_alarms_without: float = 0  # of the last exit with no floor


class Spread(msgspec.Struct, frozen=True):
    """How a measure is distributed over some images."""

    images: int
    values: tuple[float, ...]  # rising
    shares: tuple[float, ...]  # of the images, up to each value


class Usual(msgspec.Struct, frozen=True):
    """How the model behaved on its latest calibration images, for audits to compare with."""

    images: int
    changed: float  # the share whose answer was not the last exit's
    exits: tuple[float, ...]
    labels: tuple[float, ...]  # the last exit's
    measures: dict[str, Spread]


class Origin(msgspec.Struct, frozen=True):
    """How the model was made. Prediction does not read it."""

    backbone: str  # those that its stages are of, between commas
    method: str
    head: str
    reference: str
    device: str
    threads: int
    batch_size: int
    seed: int
    offramp_version: str
    keeps_head: bool = False  # whether the last exit is the user's own classifier
    classifier_accuracy: float | None = None  # of that, if labels and not its answers are the aim
    fine_tuned: bool = False
    profile: str | None = None  # the machine that the plan is for, if it was another
    backbone_milliseconds: float = 0  # an image, through the reference's whole backbone in FP32
    model_milliseconds: float = 0  # and through the chain, as it was exported
    menu: tuple[MenuRow, ...] = ()


class StageInfo(msgspec.Struct, frozen=True, kw_only=True):
    # The same in every stage of a model.
    format_version: int = FORMAT_VERSION
    stage_count: Annotated[int, msgspec.Meta(gt=0)]
    weights_sha256: str
    classes: tuple[str, ...]
    preprocessing: Recipe  # only the host's part of it is the same in every stage
    batchable: bool  # false where the backbone only computes one image at a time
    origin: Origin
    rule: str
    rejects: bool = False  # whether the last stage has a threshold too
    reject_share: float | None = None  # of known images; None if the rule sets that threshold

    # This stage's own.
    stage: int  # from 1
    exit: str
    precision: str
    pooling: str | None = None
    from_image: bool  # or from the previous stage's activation
    blends: bool  # whether it mixes the previous stage's scores into its own
    known_scores: tuple[float, ...]  # for `known_image`
    known_tolerance: float  # on the root mean square of the difference
    milliseconds: float = 0  # an image, where the model was exported

    # Set by each calibration.
    export_id: str = ""
    alpha: float = 0
    estimated_accuracy: float = 0  # of the whole model, out of fold
    estimated_loss: float = 0  # of the whole model against the reference
    loss_bound: float | None = None  # at 95%; None from release 0.1, or if the rule promises none
    advice: str | None = None  # what would help, if its images limit the model
    estimated_rejected: float = 0  # the share of labelled images
    estimated_recalls: tuple[float | None, ...] = ()  # by class
    floors: tuple[Floor, ...] = ()
    usual: Usual | None = None  # in the first stage only
    leans: tuple[float, ...] = ()  # by class; see `leaned`
    threshold: float | None = None  # None lets no image leave, or at the last stage every one
    temperature: Annotated[float, msgspec.Meta(gt=0)] = 1
    share: float = 0  # of the calibration images that left here
    accuracy: float | None = None  # on those images, out of fold


def known_image(size: tuple[int, int]) -> NDArray[np.uint8]:
    """The fixed input whose scores every stage records.

    It is a formula, so that no user's picture ships with a model, and in integers, so that it is
    the same on every machine. Bright, hard-edged texture is what makes INT8 kernels saturate.
    """
    y, x, channel = np.ogrid[: size[0], : size[1], :3]
    rings = ((x - size[1] // 3) ** 2 + (y - size[0] // 2) ** 2) // (24 + 8 * channel)
    tiles = (x // 16 + y // 12) % 2 * 64
    return np.asarray((rings + tiles + 80 * channel) % 256, dtype=np.uint8)
