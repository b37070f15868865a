import math
from dataclasses import replace

import numpy as np
import pytest

from offramp_calibrate.advice import advise
from offramp_calibrate.evidence import UNKNOWN, Evidence, Outcomes, route
from offramp_calibrate.promise import Promise
from offramp_calibrate.recalibration import with_new_images
from offramp_calibrate.rules import RULES
from offramp_calibrate.schedule import Gate, spend
from simulated import simulate

thresholds_of = RULES["harms"].thresholds


def loss_on(evidence, thresholds):
    answers = route(evidence.exits, thresholds)[1]
    return np.mean(evidence.reference == evidence.labels) - np.mean(answers == evidence.labels)


def advice_on(evidence, alpha=0.01):
    promise = Promise(evidence, alpha)
    return advise(promise, promise.thresholds(), ["cracked", "intact", "c", "d"])


def joined(old, new, alpha=0.01):
    return with_new_images(old, new.labels, new.groups, new.exits, alpha)


def test_exit_m_of_three_has_spent_m_thirds_of_the_budget():
    random = np.random.default_rng(0)
    margins = random.uniform(0.1, 1, (3, 5000))
    gates = [Gate(each, np.argsort(-each), (1 - each) / 20) for each in margins]
    budgets = np.array([3.0, 9.0])
    thresholds, leavers = spend(gates, budgets)
    spent = np.cumsum([left @ gate.prices for left, gate in zip(leavers, gates, strict=True)], 0)
    np.testing.assert_allclose(spent, np.outer([1, 2, 3], budgets) / 3, atol=0.05)
    np.testing.assert_array_equal(leavers[0], margins[0] > thresholds[:, :1])


def test_ties_and_images_that_are_held_back_never_leave():
    margins = np.array([2, 0, -1000, 1.0])
    thresholds, (leaving,) = spend(
        [Gate(margins, np.argsort(-margins), np.ones(4))], np.array([99])
    )
    assert (thresholds.item(), leaving[0].tolist()) == (0, [True, False, False, True])


def test_by_hand():
    """1,000 images bound four harms by 9.2 and five by 10.5, so it stops before the fifth."""
    labels, margins = np.arange(1000) % 2, np.linspace(10, 1, 1000)
    answers, last = labels.copy(), labels.copy()
    answers[[100, 201, 300, 401, 500, 601, 700]] ^= 1
    last[201] = answers[201]  # wrong at the last exit too, so no harm
    exits = [Outcomes.of(np.eye(2)[a] * margins[:, None], "margin") for a in (answers, last)]
    thresholds = thresholds_of(Evidence(labels, np.arange(1000), last, exits, True), 0.01)
    assert 560 < np.count_nonzero(route(exits, thresholds)[0] == 0) <= 601


def test_thresholds_hold_on_new_images_and_let_many_leave():
    fresh = simulate(np.arange(40_000) % 5, [3, 4, 6], seed=999)
    found = [thresholds_of(simulate(np.arange(1000) % 5, [3, 4, 6], x), 0.01) for x in range(60)]
    assert np.mean([loss_on(fresh, each) > 0.01 for each in found]) <= 0.05
    assert np.mean([route(fresh.exits, each)[0] < 2 for each in found]) > 0.5


@pytest.mark.parametrize(
    ("count", "early", "alpha"), [(200, 1, 0.01), (400, 1, 0.02), (700, 2, 0.02)]
)
def test_against_a_classifier_it_holds_19_times_in_20(count, early, alpha):
    """The exits change every tenth answer whatever their confidence, so the true rate is known."""
    labels, over = np.arange(count) % 3, 0
    for seed in range(200):
        random = np.random.default_rng(seed)
        answers = [*((labels + (random.random(count) < 0.1)) % 3 for _ in range(early)), labels]
        exits = [Outcomes.of(np.eye(3)[each], random.random(count)) for each in answers]
        evidence = Evidence(labels, np.arange(count), labels, exits, True, mimics_classifier=True)
        staying = math.prod(min(each, 1) for each in thresholds_of(evidence, alpha))
        over += 0.1 * (1 - staying) > alpha
    assert over <= 12


def test_a_larger_alpha_never_lowers_the_budget():
    evidence = simulate(np.arange(2000) % 4, [3, 4, 6])
    firsts = [thresholds_of(evidence, alpha)[0] for alpha in (0.001, 0.005, 0.01, 0.02, 0.05)]
    assert firsts[0] == math.inf
    assert firsts == sorted(set(firsts), reverse=True)


@pytest.mark.parametrize(("count", "opens"), [(299, False), (300, True)])
def test_an_early_exit_needs_300_images(count, opens):
    assert (thresholds_of(simulate(np.arange(count) % 2, [50, 50]), 0.01)[0] < math.inf) == opens


def test_unlabelled_images_open_an_exit_and_duplicates_do_not():
    evidence = simulate(np.arange(600) % 2, [6, 9])
    few = np.where(np.arange(600) < 40, evidence.labels, UNKNOWN)
    assert thresholds_of(replace(evidence, labels=few), 0.01)[0] < math.inf
    assert thresholds_of(replace(evidence, groups=np.arange(600) % 100), 0.01) == [math.inf]


def test_the_last_exits_own_loss_counts():
    evidence = simulate(np.arange(20_000) % 4, [3, 6])
    better = evidence.reference.copy()
    mended = np.flatnonzero(better != evidence.labels)[:120]
    better[mended] = evidence.labels[mended]
    behind = replace(evidence, reference=better, last_is_reference=False)
    assert Promise(behind, 0.01).last_exit_loss().estimate == pytest.approx(0.006)
    assert 0.007 < loss_on(behind, thresholds_of(behind, 0.01)) < 0.01
    assert thresholds_of(behind, 0.0065) == [math.inf]


def test_a_rare_class_is_not_sacrificed():
    """The early exit is sure that every image is of the common class, and 99.6% right."""
    labels = (np.arange(5000) < 20).astype(int)
    margins = np.random.default_rng(0).uniform(1, 2, (5000, 1))
    exits = [Outcomes.of(np.eye(2)[a] * margins, "margin") for a in (0 * labels, labels)]
    evidence = Evidence(labels, np.arange(5000), labels, exits, True)
    assert thresholds_of(evidence, 0.01) == [math.inf]
    assert thresholds_of(replace(evidence, mimics_classifier=True), 0.01) == [0]


def test_old_images_do_not_outvote_a_change_in_the_data():
    fresh, outvoted, held = simulate(np.arange(40_000) % 4, [3, 8], seed=999), [], []
    old = simulate(np.arange(6000) % 4, [6, 8])
    for seed in range(1, 41):
        both = joined(old, simulate(np.arange(500) % 4, [3, 8], seed))
        outvoted.append(loss_on(fresh, thresholds_of(replace(both, newest=None), 0.01)) > 0.01)
        held.append(thresholds_of(both, 0.01))
    assert np.mean(outvoted) > 0.5
    assert sum(loss_on(fresh, each) > 0.01 for each in held) <= 3
    assert np.mean([route(fresh.exits, each)[0] == 0 for each in held]) > 0.2


def test_nor_do_the_images_of_an_earlier_calibration():
    old, added = (simulate(np.arange(3000) % 4, [6, 8], seed) for seed in (0, 1))
    changed = simulate(np.arange(500) % 4, [3, 8], seed=2)
    evidence = joined(joined(old, added), changed)
    assert evidence.newest.sum() == 500
    assert loss_on(changed, thresholds_of(evidence, 0.01)) < 0.01


@pytest.mark.parametrize("count", [30, 100])
def test_a_few_more_ordinary_images_close_no_exit(count):
    old = simulate(np.arange(3000) % 4, [4, 7])
    for seed in range(1, 11):
        both = joined(old, simulate(np.arange(count) % 4, [4, 7], seed))
        assert np.mean(route(old.exits, thresholds_of(both, 0.01))[0] == 0) > 0.3
    assert f"With only {count} new images" in advice_on(both)
    assert f"calibrate with about {300 - count} more" in advice_on(both)


def test_a_few_more_images_or_a_smaller_alpha_do_not_undo_a_calibration_on_changed_data():
    fresh, old = simulate(np.arange(40_000) % 4, [3, 8], 99), simulate(np.arange(6000) % 4, [6, 8])
    losses = []
    for seed in range(1, 13):
        changed = joined(old, simulate(np.arange(500) % 4, [3, 8], seed))
        more = joined(changed, simulate(np.arange(10) % 4, [3, 8], seed + 50))
        found = [thresholds_of(*each) for each in ((changed, 0.01), (more, 0.01), (changed, 0.005))]
        assert found[1][0] >= found[0][0]
        losses.append([loss_on(fresh, each) for each in found])
    assert np.mean(losses, axis=0).max() < 0.007


def test_an_exit_that_holds_most_images_back_does_not_end_the_climb():
    evidence = simulate(np.arange(3000) % 4, [4, 5, 8])
    first, *later = evidence.exits
    gated = replace(first, confidence=np.where(first.confidence > 1.2, first.confidence, -1000))
    evidence = replace(evidence, exits=[gated, *later])
    assert 0.008 < Promise(evidence, 0.01).loss(thresholds_of(evidence, 0.01)).bound <= 0.01


def test_the_advice_on_new_images_can_be_followed():
    old = simulate(np.arange(3000) % 4, [3, 6])
    some, one_class = simulate(np.arange(400) % 4, [3, 6], 1), simulate(np.full(1200, 3), [3, 6], 2)
    assert "these same images and about 600 more" in advice_on(joined(old, some))
    assert "none of the class 'cracked', nor of 2 more" in advice_on(joined(old, one_class))
    small = simulate(np.arange(200) % 4, [3, 6])
    assert "No image can leave early" in advice_on(joined(small, one_class))
    alone = [replace(each, exits=each.exits[-1:]) for each in (old, small)]
    assert advice_on(joined(*alone)) is None


def test_new_images_do_not_share_the_risk_of_the_export():
    old = replace(simulate(np.arange(3000) % 4, [3, 6]), risk=0.01)
    new = simulate(np.arange(320) % 4, [3, 6], seed=1)
    assert not Promise(joined(old, new), 0.01).lacks_new_images


def test_a_few_images_that_plainly_lose_more_raise_the_thresholds():
    old, new = simulate(np.arange(8000) % 4, [6, 8]), simulate(np.arange(120) % 4, [1, 8], seed=1)
    assert loss_on(new, thresholds_of(old, 0.01)) > 0.1
    assert loss_on(new, thresholds_of(joined(old, new), 0.01)) <= 0.01


def test_a_last_exit_that_is_not_the_reference_is_charged_more_on_harder_images():
    def without_reference(skills, seed):
        full = simulate(np.arange(4000) % 4, skills, seed)
        return replace(full, exits=full.exits[:2], last_is_reference=False)

    old = without_reference([5, 9, 10], 0)
    alike, harder = (joined(old, without_reference(x, 1)) for x in ([5, 9, 10], [2, 3, 4]))
    assert Promise(alike, 0.01).is_within_reach
    assert not Promise(harder, 0.01).is_within_reach
    assert "export again" in advice_on(harder)


def test_the_advice_on_too_few_images_can_be_followed():
    def evidence(count):
        return replace(
            simulate(np.arange(2 * count) % 2, [50, 50]), groups=np.arange(2 * count) % count
        )

    assert advice_on(evidence(88)) == (
        "No image can leave early, since 88 distinct images (of 176; related ones count once) are "
        "too few to show that alpha is kept: add about 212 more (they need no labels), or use "
        "--alpha 0.035."
    )
    assert thresholds_of(evidence(88 + 212), 0.01)[0] < math.inf
    assert thresholds_of(evidence(88), 0.035)[0] < math.inf


def test_the_advice_names_a_rare_class():
    def evidence(count):
        return simulate(np.repeat([0, 1], [count, 920]), [50, 50])

    advice = advice_on(evidence(80))
    assert "the 80 distinct images of 'cracked' are too few" in advice
    needed = int(advice.partition("to have about ")[2].split()[0])
    assert thresholds_of(evidence(needed), 0.01)[0] < math.inf
    assert thresholds_of(evidence(needed - 2), 0.01)[0] == math.inf


def test_advice_on_a_wide_margin_stops_once_there_are_enough_images():
    assert "add about 600 more" in advice_on(simulate(np.arange(400) % 4, [3, 6]))
    assert advice_on(simulate(np.arange(2000) % 4, [3, 6])) is None
