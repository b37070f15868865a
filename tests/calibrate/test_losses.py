from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from offramp_calibrate.evidence import UNKNOWN, Evidence, Outcomes
from offramp_calibrate.losses import LossMeter, Tally, images_needed, upper_bound

OPEN = [0]


def evidence_of(labels, early, last=None, classes=3):
    """Two exits that are equally sure of every answer."""
    last = labels if last is None else last
    exits = [Outcomes.of(np.eye(classes)[each], "margin") for each in (early, last)]
    return Evidence(labels, np.arange(len(labels)), last, exits, True)


def wrong_at(labels, rows, by=1):
    answers = labels.copy()
    answers[rows] = (answers[rows] + by) % 3
    return answers


@pytest.mark.parametrize("harms", [0, 1, 7, 60])
def test_without_corrections_the_bound_is_poissons(harms):
    bound = upper_bound(Tally(harms, harms), Tally(0, 0), 1, 0.05)
    assert stats.poisson.cdf(harms, bound) == pytest.approx(0.05)


@pytest.mark.parametrize("loss", [3, 4.5, 10, 30])
@pytest.mark.parametrize("corrected", [0.3, 2, 10, 40])
def test_with_corrections_it_is_wrong_about_once_in_20_at_most(loss, corrected):
    h, c = np.ogrid[:150, :150]
    chances = stats.poisson.pmf(h, loss + corrected) * stats.poisson.pmf(c, corrected)
    assert chances[upper_bound(Tally(h, h), Tally(c, c), 1, 0.05) < loss].sum() <= 0.055


def test_a_point_of_accuracy_takes_300_images():
    labels = np.arange(300) % 3
    assert images_needed(0.01, 0.05) == 300
    assert 0.00998 < LossMeter(evidence_of(labels, labels)).loss(OPEN).bound < 0.01


def test_corrections_offset_harms_and_shared_mistakes_cost_nothing():
    labels = np.arange(900) % 3
    early, last = wrong_at(labels, range(12)), wrong_at(labels, range(9, 15), by=2)
    evidence = evidence_of(labels, early, last)
    assert LossMeter(evidence).loss(OPEN).estimate == pytest.approx((9 - 3) / 900)
    assert LossMeter(evidence, forgives=False).loss(OPEN).estimate == pytest.approx(15 / 900)
    assert LossMeter(replace(evidence, altered=True)).loss(OPEN).estimate == pytest.approx(15 / 900)
    assert LossMeter(evidence).loss([np.inf]) == pytest.approx((0, 0))


def test_a_group_counts_as_one_image():
    labels = np.arange(300) % 3
    single = evidence_of(labels, wrong_at(labels, range(3)))
    rows = np.repeat(np.arange(300), 1 + np.arange(300) % 7)
    copies = replace(evidence_of(labels[rows], single.exits[0].answers[rows]), groups=rows)
    assert LossMeter(copies).loss(OPEN) == pytest.approx(LossMeter(single).loss(OPEN))


def test_a_rare_class_decides_macro_accuracy():
    labels = np.repeat([0, 1, 2], [50, 2000, 2000])
    meter = LossMeter(evidence_of(labels, wrong_at(labels, [0])))
    assert meter.loss(OPEN).estimate == pytest.approx(1 / 150)
    assert meter.worth == pytest.approx(150, rel=0.06)


def test_classes_that_differ_only_by_chance_cost_no_images():
    labels = np.repeat([0, 1, 2], [92, 100, 108])
    assert LossMeter(evidence_of(labels, labels)).worth == pytest.approx(300)


@pytest.mark.parametrize(("unlabelled_changes", "expected"), [(54, 0), (0, 0), (108, 54 / 3000)])
def test_labels_forgive_for_unlabelled_images_but_never_too_much(unlabelled_changes, expected):
    """Among 300 labelled images, three changes are harms and three are corrections."""
    truth = np.arange(3000) % 3
    last = wrong_at(truth, range(3, 6))
    early = wrong_at(truth, [*range(3), *range(300, 300 + unlabelled_changes)])
    labels = np.where(np.arange(3000) < 300, truth, UNKNOWN)
    evidence = replace(evidence_of(truth, early, last), labels=labels)
    assert LossMeter(evidence).loss(OPEN).estimate == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("kept", [2, 5, 40])
def test_outcomes_rank_classes_alike_however_many_are_kept(kept):
    scores = np.random.default_rng(0).integers(0, 9, (30, 40)).astype(np.float32)
    outcomes = Outcomes.of(scores, "margin", kept)
    for row, classes in zip(scores, outcomes.classes, strict=True):
        assert classes.tolist() == sorted(range(40), key=lambda each: -row[each])[:kept]
    np.testing.assert_allclose(outcomes.all_scores(40).sum(1), scores.sum(1), rtol=1e-5)
