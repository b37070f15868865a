"""--min-recall and `offramp audit` on the solar cells, over many splits.

Each split trains on 70% of the cells, with its defects cut to 8%. Every other defect tests the
recall. An audit gets 300 of the other cells, as many of them defective as in training.
"""

import logging
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image, ImageFilter
from scipy.stats import binomtest

import offramp
from benchmarks.backbones import backbone_specs
from benchmarks.cases import Workshop, workshop_options
from benchmarks.peers import Pixels
from benchmarks.results import Result
from benchmarks.solar_cells import solar_cells
from benchmarks.splits import split, write_list
from offramp.auditing import audit, sight
from offramp.terminal import print_table
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.evidence import Floats, Mask
from offramp_export import export

_DEFECTIVE, _FLOOR, _RARE, _TRAINING, _AUDITED = "defective", 0.9, 0.08, 0.7, 300
_COSTLY = 0.05  # of accuracy, overall or macro
_FAULTS: dict[str, tuple[Callable[[Image.Image, float], Image.Image], Sequence[float]]] = {
    "blur": (lambda image, radius: image.filter(ImageFilter.GaussianBlur(radius)), (0.5, 1, 2, 4)),
    "exposure": (lambda image, gain: image.point(lambda x: x * gain), (0.8, 0.6, 0.4, 0.2, 2.0)),
}


def measure(shop: Workshop, seed: int, backbone: str, **settings: Any) -> Result:
    cells, folder = solar_cells(), shop.work / "inspection"
    working = round(_TRAINING * cells.labels.count("working"))
    each = {"working": working, _DEFECTIVE: round(working * _RARE / (1 - _RARE))}
    train, test = split(cells, each, seed)
    listed = write_list(train, folder.with_suffix(".csv"))
    specs, floor = backbone_specs(backbone, shop.work), {_DEFECTIVE: _FLOOR}
    export(specs, listed, folder, min_recall=floor, device="cpu", **settings)

    model = offramp.load(folder, "cpu")
    images = [model.recipe.read(path) for path in test.paths]
    defects = np.array(test.labels) == _DEFECTIVE
    predictions = list(model.predict_decoded(images))
    flagged = np.array([each.label == _DEFECTIVE for each in predictions])
    caught = int(flagged[defects].sum())
    result = {
        "recall": caught / defects.sum(),
        "under_floor": bool(binomtest(caught, int(defects.sum()), _FLOOR, "less").pvalue < 0.05),
        "false_alarms": float(flagged[~defects].mean()),
        "of_reference": _false_alarms_at(caught, _suspicion(model, images), defects),
        "left_early": float(np.mean([each.exit != len(model.stages) for each in predictions])),
    }
    random, rare = np.random.default_rng(seed), round(_RARE * _AUDITED)
    counts = ((defects, rare), (~defects, _AUDITED - rare))
    rows = np.concatenate([random.permutation(np.flatnonzero(x))[:n] for x, n in counts])
    return result | _audits(model, [images[row] for row in rows], defects[rows])


def _suspicion(model: offramp.Model, images: Sequence[Pixels]) -> Floats:
    """The reference's, which is the last exit."""
    batches = batched(images, model.device.batch_size)
    scores = np.vstack([list(model.every_stage(batch))[-1].scores for batch in batches])
    return np.asarray(2 * scores[:, model.classes.index(_DEFECTIVE)] - scores.sum(axis=1))


def _false_alarms_at(caught: int, suspicion: Floats, defects: Mask) -> float:
    return float(np.mean(suspicion[~defects] >= np.sort(suspicion[defects])[-caught]))


def _audits(model: offramp.Model, images: Sequence[Pixels], defects: Mask) -> Result:
    """Of the images as they are, and after the mildest step of each fault that costs enough."""
    usual = model.stages[0].usual
    assert usual

    def alarm_and_accuracies(images: Sequence[Pixels]) -> tuple[bool, Floats]:
        sightings = [x for batch in batched(images, 8) for x in sight(model, batch)]
        defective = model.classes.index(_DEFECTIVE)
        flagged = np.array([(x.label == defective) != x.is_changed for x in sightings])
        accuracies = np.mean(flagged == defects), macro_accuracy(1 * defects, 1 * flagged)
        return audit(model.stages[0], usual, sightings)["alarm"], np.array(accuracies)

    alarm, before = alarm_and_accuracies(images)
    result: Result = {"unchanged": alarm}
    for name, (fault, steps) in _FAULTS.items():
        for step in steps:
            spoilt = [np.asarray(fault(Image.fromarray(image), step)) for image in images]
            alarm, after = alarm_and_accuracies(spoilt)
            if (before - after).max() >= _COSTLY:
                result |= {name: alarm, f"{name}_step": step}
                break
    return result


@click.command(help=__doc__)
@click.option("--backbone", default="mobilenetv3")
@click.option("--alpha", default=0.01)
@click.option("--splits", default=20)
@workshop_options
def main(backbone: str, alpha: float, splits: int, work: Path, **data: str | None) -> None:
    logging.disable(logging.WARNING)  # every export would say that defects are few
    shop, name, results = Workshop(work, data), f"inspection-{backbone}-{alpha:g}", []
    for seed in range(splits):
        if not (result := shop.results.get(name, seed)):
            shop.results.put(name, seed, result := measure(shop, seed, backbone, alpha=alpha))
        results.append(result)
    means = ("recall", "false_alarms", "of_reference", "left_early")
    rows = [[key, f"{np.mean([each[key] for each in results]):.1%}"] for key in means]
    for key in ("under_floor", "unchanged", *_FAULTS):
        found = [each[key] for each in results if key in each]
        rows.append(
            [key if key == "under_floor" else f"alarms, {key}", f"{sum(found)} of {len(found)}"]
        )
    print_table(["", "over the splits"], rows)


if __name__ == "__main__":
    main()
