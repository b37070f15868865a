"""Charts and thumbnails, as data URLs.

No class name or path is drawn here: matplotlib would read `$` as mathematics, and its font lacks
most scripts. Names belong in the page's own text.
"""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image

from offramp_calibrate.report.findings import AlarmCurve, ClassResult
from offramp_calibrate.report.tradeoff import Point

_BLUE, _ORANGE, _GREY, _FAINT = "#2563b0", "#c2570c", "#5b6675", "#e3e7ed"
_STYLE = {
    "figure.figsize": (4.6, 3.2),
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.labelcolor": _GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1.2,
}
_LABEL_GAP = 0.12  # of the time axis: nearer alphas would print over each other
_TICK_STEPS = (1, 2, 5, 10)
_THUMBNAIL = (224, 224)


def tradeoff_chart(points: Sequence[Point], own_alpha: float, measure: str, last: float) -> str:
    """`measure`, a field of Point, against time. `last` is the last exit's value of it."""
    times = [point.milliseconds for point in points]
    values = [getattr(point, measure) for point in points]
    own = [point.alpha for point in points].index(own_alpha)
    svg = io.BytesIO()
    with _chart(svg, "estimated ms an image", measure.replace("_", " ")) as axes:
        axes.plot(times, values, "o-", color=_BLUE, markersize=4, label="other alphas")
        axes.plot(times[own], values[own], "o", color=_ORANGE, markersize=8, label="this model")
        axes.axhline(last, color=_GREY, linestyle="--", linewidth=1, label="last exit", zorder=1)
        axes.margins(0.1, 0.18)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
        labelled: list[float] = []
        for index in (own, *range(len(points))):
            if all(abs(times[index] - time) > _LABEL_GAP * np.ptp(times) for time in labelled):
                labelled.append(times[index])
                axes.annotate(
                    f"{points[index].alpha:g}",
                    (times[index], values[index]),
                    xytext=(4, -13),
                    textcoords="offset points",
                    color=_ORANGE if index == own else _BLUE,
                    fontsize=9,
                    bbox={"color": "white", "alpha": 0.8, "pad": 0},
                )
    return _data_url("image/svg+xml", svg)


def classes_chart(results: Sequence[ClassResult], measure: str) -> str:
    """`measure`, the accuracy or the loss, of every class, however many there are."""
    is_loss = measure == "loss"
    values = sorted((getattr(result, measure) for result in results), reverse=is_loss)
    svg = io.BytesIO()
    up = "loss against the last exit" if is_loss else measure
    with _chart(svg, "classes, the worst first", up) as axes:
        axes.stairs(values, fill=True, color=_ORANGE if is_loss else _BLUE, alpha=0.7)
        axes.set_xlim(0, len(results))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=_TICK_STEPS))
    return _data_url("image/svg+xml", svg)


def alarm_chart(curve: AlarmCurve) -> str:
    svg = io.BytesIO()
    with _chart(svg, "false alarms", "misses") as axes:
        axes.plot(curve.false_alarms, curve.misses, color=_BLUE, label="the last exit, leaning")
        axes.plot(*curve.own, "o", color=_ORANGE, markersize=8, label="this model")
        axes.xaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
        axes.legend()
    return _data_url("image/svg+xml", svg)


def thumbnail(pixels: NDArray[np.uint8]) -> str:
    image, jpeg = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(jpeg, "JPEG", quality=85)
    return _data_url("image/jpeg", jpeg)


@contextmanager
def _chart(svg: io.BytesIO, across: str, up: str) -> Iterator[Axes]:
    """Axes with a share up the side, saved to `svg` after the block. No matplotlibrc applies."""
    with style.context(_STYLE, after_reset=True):
        figure = Figure()
        axes = figure.add_subplot(xlabel=across, ylabel=up)
        axes.yaxis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):zg}%")
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS))
        yield axes
        figure.savefig(svg, format="svg")


def _data_url(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
