import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp_calibrate.evidence import UNKNOWN, Evidence, Outcomes, route
from offramp_calibrate.probabilities import fit_temperature, top_probability
from offramp_calibrate.promise import Promise, images_needed
from offramp_calibrate.rules import RULES, eq4, rule_named
from offramp_calibrate.settings import explain_shortage, find_thresholds


def simulate(labels, skills, seed=0, confidence="margin"):
    """An exit for each skill, all finding the same images hard. The last is the reference."""
    random, classes = np.random.default_rng(seed), labels.max() + 1
    ease = random.gamma(4, 0.25, (len(labels), 1)) * np.eye(classes)[labels]
    exits = [Outcomes.of(s * ease + random.normal(size=ease.shape), confidence) for s in skills]
    return Evidence(labels, np.arange(len(labels)), exits[-1].answers, exits, True)


def replace(evidence, **changes):
    return Evidence(**{**vars(evidence), **changes})


def harmed(evidence, thresholds):
    leaves, answers = route(evidence.exits, thresholds)
    return leaves, (answers != evidence.labels) & (evidence.exits[-1].answers == evidence.labels)


@pytest.mark.parametrize(("rate", "expected"), [(0.03, 97), (0.29, 71), (0.019, 99), (0.001, 99)])
def test_eq4_takes_the_counted_largest_and_at_zero_the_largest(rate, expected):
    assert eq4(np.random.default_rng(0).permutation(100).astype(float), rate) == expected


def test_eq4_schedules():
    labels = np.zeros(300, int)
    scores = np.column_stack([np.full(300, 150.5), np.arange(300)])
    evidence = Evidence(labels, np.arange(300), labels, [Outcomes.of(scores, "top")] * 3, True)
    assert RULES["benjamini-hochberg"].thresholds(evidence, 0.1) == [290, 280]
    assert RULES["bonferroni"].thresholds(evidence, 0.1) == [290, 290]


def test_default_rule_by_hand():
    """With n + 1 = 1,000, M = 2 and alpha = 0.01, four harms are allowed: the fifth is stopped."""
    labels = np.arange(999) % 3
    margins, answers = np.linspace(10, 1, 999), labels.copy()
    wrong = [10, 20, 30, 40, 50, 60, 70]
    answers[wrong] = (answers[wrong] + 1) % 3
    last = labels.copy()
    last[20] = answers[20]  # wrong at the last exit too, so no harm
    exits = [Outcomes.of(np.eye(3)[a] * margins[:, None], "margin") for a in (answers, last)]
    evidence = Evidence(labels, np.arange(999), last, exits, True)
    (threshold,) = RULES["harms"].thresholds(evidence, 0.01)
    assert threshold == pytest.approx(margins[60])
    assert route(exits, [threshold])[0][59:61].tolist() == [0, 1]  # on the threshold is not enough


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.floats(0.5, 6), min_size=2, max_size=5),
    st.integers(10, 400),
    st.sampled_from([0.01, 0.03, 0.1]),
    st.integers(0, 1000),
)
def test_default_rule_keeps_its_schedule(skills, each, alpha, seed):
    evidence = simulate(np.arange(4 * each) % 4, skills, seed)
    thresholds = RULES["harms"].thresholds(evidence, alpha)
    leaves, harms = harmed(evidence, thresholds)
    for m, threshold in enumerate(thresholds, 1):
        if threshold < math.inf:
            spent = (harms[leaves < m].sum() + m) / (4 * each + 1)
            assert spent <= alpha * m / len(skills) + 1e-6
    assert Promise(evidence).loss(evidence.exits[:-1], thresholds)[1] <= alpha


def test_thresholds_hold_on_new_images_and_let_many_leave():
    fresh = simulate(np.arange(40_000) % 5, [3, 4, 6], seed=999)
    losses, early = [], []
    for seed in range(60):
        thresholds = RULES["harms"].thresholds(simulate(np.arange(1000) % 5, [3, 4, 6], seed), 0.01)
        leaves, answers = route(fresh.exits, thresholds)
        losses.append(np.mean(fresh.reference == fresh.labels) - np.mean(answers == fresh.labels))
        early.append(np.mean(leaves < 2))
    assert np.mean(np.array(losses) > 0.01) <= 0.05
    assert np.mean(early) > 0.4


@pytest.mark.parametrize(("count", "opens"), [(198, False), (199, True)])
def test_two_exits_need_199_images(count, opens):
    evidence = replace(simulate(np.arange(count) % 2, [50, 50]), mimics_classifier=True)
    assert images_needed(2, 0.01) == 199
    assert (RULES["harms"].thresholds(evidence, 0.01)[0] < math.inf) == opens


def test_shortage_says_how_many_more_and_which_alpha(caplog):
    explain_shortage(simulate(np.arange(60) % 2, [5, 5]), 2, 0.01)
    assert "Add about 139 more" in caplog.text
    assert "--alpha 0.033" in caplog.text


def test_unlabelled_images_open_an_exit_and_duplicates_do_not():
    evidence = simulate(np.arange(600) % 2, [6, 9])
    few = np.where(np.arange(600) < 40, evidence.labels, UNKNOWN)
    assert RULES["harms"].thresholds(replace(evidence, labels=few), 0.01)[0] < math.inf
    copies = replace(evidence, groups=np.arange(600) % 100)
    assert RULES["harms"].thresholds(copies, 0.01) == [math.inf]


def test_last_exits_own_loss_is_taken_first():
    evidence = simulate(np.arange(20_000) % 4, [3, 6])
    better = evidence.reference.copy()
    mended = np.flatnonzero(better != evidence.labels)[:120]
    better[mended] = evidence.labels[mended]
    behind = replace(evidence, reference=better, last_is_reference=False)
    assert Promise(behind).own_loss == pytest.approx(0.006)
    assert RULES["harms"].thresholds(behind, 0.01) == RULES["harms"].thresholds(evidence, 0.004)
    assert RULES["harms"].thresholds(behind, 0.005) == [math.inf]


def test_rare_class_is_not_sacrificed():
    """The early exit is sure that every image is of the common class, and 99.6% right."""
    labels = (np.arange(5000) < 20).astype(int)
    margins = np.random.default_rng(0).uniform(1, 2, (5000, 1))
    exits = [Outcomes.of(np.eye(2)[a] * margins, "margin") for a in (0 * labels, labels)]
    evidence = Evidence(labels, np.arange(5000), labels, exits, True)
    assert not harmed(evidence, RULES["harms"].thresholds(evidence, 0.01))[1].any()
    overall_only = replace(evidence, mimics_classifier=True)
    assert harmed(evidence, RULES["harms"].thresholds(overall_only, 0.01))[1].sum() == 20


def test_old_images_do_not_outvote_a_change_in_new_ones():
    old, new = simulate(np.arange(8000) % 4, [5, 8]), simulate(np.arange(600) % 4, [1, 8], seed=1)
    both = Evidence(
        np.concatenate([old.labels, new.labels]),
        np.arange(8600),
        np.concatenate([old.reference, np.full(600, UNKNOWN)]),
        [Outcomes.join(pair) for pair in zip(old.exits, new.exits, strict=True)],
        True,
    )
    assert harmed(new, RULES["harms"].thresholds(both, 0.01))[1].mean() > 0.01
    assert harmed(new, find_thresholds(both, "harms", 0.01))[1].mean() <= 0.01


@pytest.mark.parametrize("count", [30, 100])
def test_a_few_more_ordinary_images_close_no_exit(count):
    for seed in range(40):
        both = simulate(np.arange(3000 + count) % 4, [4, 7], seed)
        both = replace(both, reference=np.where(both.groups < 3000, both.reference, UNKNOWN))
        assert find_thresholds(both, "harms", 0.01)[0] < math.inf


@pytest.mark.parametrize("classes", [2, 40])
def test_temperature_recovers_true_probabilities(classes):
    random = np.random.default_rng(0)
    logits = random.normal(0, 5, (20_000, classes))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    exit = Outcomes.of(0.1 * logits, "margin")
    right = exit.answers == labels
    temperature = fit_temperature(exit, classes, right.astype(float), np.ones(20_000, bool))
    assert temperature == pytest.approx(0.1, rel=0.1)
    assert top_probability(exit, classes, temperature).mean() == pytest.approx(
        right.mean(), abs=0.01
    )


def by_hand(rule, wrong, alpha):
    """A hundred images of falling confidence. Returns how many pass the first exit."""
    labels = np.arange(100) % 3
    answers = labels.copy()
    answers[wrong] = (answers[wrong] + 1) % 3
    heights = np.linspace(8, 1, 100)[:, None]
    exits = [Outcomes.of(np.eye(3)[a] * heights, RULES[rule].confidence) for a in (answers, labels)]
    thresholds = RULES[rule].thresholds(
        Evidence(labels, np.arange(100), labels, exits, True), alpha
    )
    return np.count_nonzero(route(exits, thresholds)[0] == 0)


def test_the_flat_rule_counts_errors_among_all_images():
    assert by_hand("flat", [10, 20, 30, 40], 0.02) == 30


def test_cascaded_inference_counts_errors_among_those_that_pass():
    """One error in the surest 50 is 2%, though it was more on the way there."""
    assert by_hand("cascaded", [10, 60, 61], 0.02) == 60


@pytest.mark.parametrize("rule", ["branchynet", "cdl"])
def test_a_common_threshold_loses_at_most_alpha(rule):
    assert by_hand(rule, [10, 20, 30, 40], 0.02) == 30


def test_the_fixed_rule_takes_the_papers_threshold_or_the_users():
    evidence = simulate(np.arange(30) % 3, [1, 2, 3])
    assert rule_named("fixed").thresholds(evidence, 0.5) == [0.06, 0.06]
    assert rule_named("fixed=-0.5").thresholds(evidence, 0.5) == [-0.5, -0.5]


def test_against_a_classifier_the_bound_holds_19_times_in_20():
    """Two exits change every tenth answer whatever their confidence, so the true rate is known."""
    labels, over = np.arange(1400) % 3, 0
    for seed in range(200):
        random = np.random.default_rng(seed)
        answers = [*((labels + (random.random(1400) < 0.1)) % 3 for _ in range(2)), labels]
        exits = [Outcomes.of(np.eye(3)[each], random.random(1400)) for each in answers]
        evidence = Evidence(labels, np.arange(1400), labels, exits, True, mimics_classifier=True)
        over += 0.1 * (1 - math.prod(RULES["harms"].thresholds(evidence, 0.01))) > 0.01
    assert over <= 10
