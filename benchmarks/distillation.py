"""Whether it pays to train the small network towards the labels and the reference's features.

The student trains on half of the training images, since the promise needs the others unseen. Its
head is fitted on all of them, trained or not. The figure is the share of the test images that it
can answer, largest margins first, for 1% of harms. "Promised" is the share that passes the
promise's bound, on as many images as each student leaves unseen: all, or half once it is trained.
"""

import copy
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import timm
import torch
from torch.nn import functional

from benchmarks.cases import Case, Workshop, workshop_options
from offramp.data.datasets import Dataset
from offramp.format.metadata import Recipe
from offramp.terminal import print_table
from offramp_calibrate.classifiers import LS_SVM
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.evidence import Floats, Integers, Mask
from offramp_calibrate.heads import PENALTIES, Head, Trainer, deal_folds
from offramp_calibrate.losses import Tally, unseen_weight, upper_bound
from offramp_calibrate.scaling import Scaling

_STUDENT, _STUDENT_SIDE, _SIDE = "mobilenetv4_conv_small.e2400_r224_in1k", 160, 224
_RESNET, _DINO = "resnet50.a1_in1k", "vit_small_patch14_dinov2.lvd142m"
_CASES = {
    "terriers": Case("terriers", 60, _RESNET),
    "cells": Case("cells", 0.4, _DINO),
    "caltech": Case("caltech", 30, _DINO, classes=60, tested=30),
}
_ALPHA, _RISK, _BATCH, _RESAMPLES = 0.01, 0.05, 32, 1000
_SHARPNESS = 4  # turns least-squares scores, which aim at ±1, into logits


class Training(NamedTuple):
    """The defaults did best on the unseen half of the training images."""

    epochs: int = 16
    rate: float = 2e-4
    first_block: int = 2  # of five; those before it stay as they are
    frozen_statistics: bool = True  # of batch normalisation
    label_weight: float = 1
    feature_weight: float = 1
    smallest_crop: float = 0.6  # as a share of the area
    averaging: float = 0.3  # the original weights' share in the final ones


@dataclass(frozen=True)
class Images:
    pixels: torch.Tensor  # bytes: images × 3 × height × width
    labels: Integers

    @classmethod
    def of(cls, dataset: Dataset) -> Images:
        recipe = Recipe(_SIDE, _SIDE, (0,), (1,))  # only its size matters here
        pixels = torch.from_numpy(np.stack([recipe.read(path) for path in dataset.paths]))
        labels = np.unique(dataset.labels, return_inverse=True)[1]
        return cls(pixels.permute(0, 3, 1, 2), labels)

    def take(self, rows: Mask) -> Images:
        return Images(self.pixels[rows], self.labels[rows])

    @property
    def trainer(self) -> Trainer:
        return Trainer(self.labels, np.arange(len(self.labels)), int(self.labels.max()) + 1)


def pretrained(name: str) -> torch.nn.Module:
    size = {"img_size": _SIDE} if name == _DINO else {}
    network = timm.create_model(name, pretrained=True, num_classes=0, **size)
    return network.eval().to(memory_format=torch.channels_last)


def resized(pixels: torch.Tensor, side: int) -> torch.Tensor:
    return functional.interpolate(pixels, (side, side), mode="bilinear", antialias=True)


def pooled(network: torch.nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    """The root of the last map's average, or the class token beside the other tokens' average."""
    mean, std = (torch.tensor(network.pretrained_cfg[x]).view(3, 1, 1) for x in ("mean", "std"))
    inputs = ((pixels / 255 - mean) / std).contiguous(memory_format=torch.channels_last)
    last = network.forward_features(inputs)
    if last.ndim == 3:
        return torch.cat([last[:, 0], last[:, 1:].mean(1)], 1)
    return (last.mean((2, 3)) + 1e-4).sqrt()  # the root has no gradient at 0


def student_features(student: torch.nn.Module, images: Images) -> Floats:
    with torch.no_grad():
        batches = (resized(batch, _STUDENT_SIDE) for batch in images.pixels.split(_BATCH))
        return np.vstack([pooled(student, batch).numpy() for batch in batches])


def reference_features(name: str, images: Images, work: Path) -> Floats:
    """Kept under `work`, one image to a file."""
    network, folder, rows = pretrained(name), work / "distillation" / name, []
    folder.mkdir(parents=True, exist_ok=True)
    for pixels in images.pixels:
        path = folder / f"{hashlib.sha256(pixels.numpy().tobytes()).hexdigest()}.npy"
        if not path.exists():
            with torch.no_grad():
                np.save(path, pooled(network, pixels[np.newaxis]).numpy())
        rows.append(np.load(path))
    return np.vstack(rows)


def fit_head(features: Floats, images: Images, unseen: Mask) -> Head:
    """On all the images, with the penalty that is best on those that the network has not seen."""
    trainer = images.trainer
    scores = trainer.out_of_fold(features, LS_SVM, PENALTIES)
    best = np.argmin([trainer.misfit(each, unseen) for each in scores])
    return trainer.fit(features, LS_SVM, PENALTIES[best])


def augmented(pixels: torch.Tensor, smallest: float, random: np.random.Generator) -> torch.Tensor:
    """A random crop of each image, flipped half of the time."""
    crops = []
    for image in pixels.split(1):
        area, aspect = random.uniform(smallest, 1), math.exp(random.uniform(-0.1, 0.1))
        height, width = (round(_SIDE * min(1, area**0.5 * x)) for x in (aspect, 1 / aspect))
        top, left = (random.integers(_SIDE - x + 1) for x in (height, width))
        crop = resized(image[..., top : top + height, left : left + width], _STUDENT_SIDE)
        crops.append(crop.flip(3) if random.random() < 0.5 else crop)
    return torch.cat(crops)


def least_squares_layer(inputs: Floats, targets: Floats) -> torch.nn.Linear:
    """So that the first gradients do not spoil the features to suit a random layer."""
    layer, mean = torch.nn.Linear(inputs.shape[1], targets.shape[1]), targets.mean(axis=0)
    gram = inputs.T @ inputs + np.eye(inputs.shape[1])
    weight = np.linalg.solve(gram, inputs.T @ (targets - mean)).T
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(mean)})
    return layer


def distil(
    original: torch.nn.Module, seen: Images, reference: Floats, training: Training, seed: int
) -> torch.nn.Module:
    """Cross-entropy on the labels, plus cosine distance from the reference's features."""
    student, random = copy.deepcopy(original), np.random.default_rng(seed)
    features = student_features(student, seen)
    scaling, targets = Scaling.of(features), Scaling.of(reference).apply(reference)
    counts = np.bincount(seen.labels)
    signs = 2 * np.eye(len(counts))[seen.labels] - 1
    head, projection = (least_squares_layer(scaling.apply(features), x) for x in (signs, targets))
    mean, factor = torch.tensor(scaling.mean), torch.tensor(scaling.factor)
    class_weights = torch.tensor(1 / counts, dtype=torch.float32)

    def loss(rows: Integers) -> torch.Tensor:
        pixels = augmented(seen.pixels[rows], training.smallest_crop, random)
        scaled = functional.normalize((pooled(student, pixels) - mean) * factor)
        labels, wanted = torch.tensor(seen.labels[rows]), torch.tensor(targets[rows])
        entropy = functional.cross_entropy(_SHARPNESS * head(scaled), labels, class_weights)
        distance = 1 - functional.cosine_similarity(projection(scaled), wanted).mean()
        return training.label_weight * entropy + training.feature_weight * distance

    student.requires_grad_(False)
    blocks = student.blocks[training.first_block :].requires_grad_()
    blocks.train(not training.frozen_statistics)
    batches = list(_batches(len(seen.labels), training.epochs, random))
    optimiser = torch.optim.Adam(torch.nn.ModuleList([blocks, head, projection]).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, training.rate, len(batches), pct_start=0.15, cycle_momentum=False
    )
    for rows in batches:
        optimiser.zero_grad()
        loss(rows).backward()
        optimiser.step()
        schedule.step()
    return averaged(student.eval(), original, training.averaging)


def _batches(count: int, epochs: int, random: np.random.Generator) -> Iterator[Integers]:
    for _ in range(epochs):
        yield from np.array_split(random.permutation(count), count // _BATCH)


def averaged(student: torch.nn.Module, original: torch.nn.Module, share: float) -> torch.nn.Module:
    for name, weights in student.state_dict().items():
        if weights.is_floating_point():
            weights.lerp_(original.state_dict()[name], share)
    return student


class Answers(NamedTuple):
    """A student's, on the test images."""

    accuracy: float  # macro
    margins: Floats
    losses: Integers  # 1 for a harm, −1 for a correction

    @classmethod
    def of(cls, scores: Floats, reference: Integers, labels: Integers) -> Answers:
        ranked, answers = np.sort(scores), scores.argmax(axis=1)
        losses = 1 * (reference == labels) - (answers == labels)
        return cls(macro_accuracy(labels, answers), ranked[:, -1] - ranked[:, -2], losses)

    def answerable(self, rows: Integers) -> float:
        harms = self.losses[self._by_margin(rows)] > 0
        return float(np.mean(np.cumsum(harms) <= _ALPHA * len(rows)))

    def promised(self, labels: Integers, counts: Integers) -> float:
        """The mean share that leaves before the bound on the overall or macro loss exceeds alpha.

        The images that set the threshold are drawn from these, about `counts` of each class.
        """
        random, shares = np.random.default_rng(0), []
        for draw in random.integers(len(labels), size=(_RESAMPLES, counts.sum())):
            rows = self._by_margin(draw)
            overall, macro = np.full(len(rows), 1 / len(rows)), 1 / (len(counts) * counts)
            bounds = [_bounds(self.losses[rows], x) for x in (overall, macro[labels[rows]])]
            shares.append(np.logical_and.accumulate(np.maximum(*bounds) <= _ALPHA).mean())
        return float(np.mean(shares))

    def _by_margin(self, rows: Integers) -> Integers:
        return rows[np.argsort(-self.margins[rows])]


def _bounds(losses: Integers, weights: Floats) -> Floats:
    """On the loss, if the first image leaves, the first two, and so on."""
    counted = (weights * (losses == sign) for sign in (1, -1))
    harms, corrections = (Tally(np.cumsum(x), np.cumsum(x**2)) for x in counted)
    return upper_bound(harms, corrections, unseen_weight(weights), _RISK)


def measure(shop: Workshop, case: Case, seeds: Sequence[int]) -> Iterator[list[str]]:
    """Rows of the table. A seed draws the half that is trained on, the batches and the crops."""
    train, test = map(Images.of, shop.split(case, 0))
    taught, tested = (reference_features(case.backbone, x, shop.work) for x in (train, test))
    everything, original = np.ones(len(train.labels), bool), pretrained(_STUDENT)
    reference = fit_head(taught, train, everything).scores(tested).argmax(axis=1)
    rows = np.arange(len(test.labels))
    resamples = np.random.default_rng(0).choice(rows, (_RESAMPLES, len(rows)))

    def answers_of(student: torch.nn.Module, unseen: Mask) -> Answers:
        head = fit_head(student_features(student, train), train, unseen)
        return Answers.of(head.scores(student_features(student, test)), reference, test.labels)

    def figures(answers: Answers, unseen: Mask) -> list[str]:
        promised = answers.promised(test.labels, np.bincount(train.labels[unseen]))
        return [f"{x:.1%}" for x in (answers.accuracy, promised, answers.answerable(rows))]

    def gain(students: Sequence[Answers]) -> str:
        """Their mean, in points, with a paired bootstrap interval over the test images."""
        found, *others = (
            100 * (np.mean([each.answerable(x) for each in students]) - untouched.answerable(x))
            for x in (rows, *resamples)
        )
        low, high = np.percentile(others, [2.5, 97.5])
        return f"{found:+.1f} ({low:+.1f} to {high:+.1f})"

    untouched, trained = answers_of(original, everything), []
    yield ["reference", f"{macro_accuracy(test.labels, reference):.1%}", "", "", ""]
    yield ["untouched", *figures(untouched, everything), ""]
    for seed in seeds:
        unseen = deal_folds(train.labels, train.trainer.groups, 2, seed) == 1
        student = distil(original, train.take(~unseen), taught[~unseen], Training(), seed)
        trained.append(answers_of(student, unseen))
        yield [f"trained, seed {seed}", *figures(trained[-1], unseen), gain(trained[-1:])]
    yield ["trained, mean", "", "", "", gain(trained)]


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(_CASES)))
@click.option("--seed", "seeds", multiple=True, type=int, default=(0, 1))
@workshop_options
def main(cases: Sequence[str], seeds: Sequence[int], work: Path, **data: str | None) -> None:
    for name in cases or _CASES:
        rows = list(measure(Workshop(work, data), _CASES[name], seeds))
        print_table([name, "macro accuracy", "promised", "answerable", "gain (95%)"], rows)


if __name__ == "__main__":
    main()
