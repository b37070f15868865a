import numpy as np
import pytest

from offramp_calibrate.evidence import Evidence, Outcomes, route
from offramp_calibrate.probabilities import fit_temperature, top_probability
from offramp_calibrate.rules import RULES, eq4, rule_named
from simulated import simulate


@pytest.mark.parametrize(("rate", "expected"), [(0.03, 97), (0.29, 71), (0.019, 99), (0.001, 99)])
def test_eq4_takes_the_counted_largest_and_at_zero_the_largest(rate, expected):
    assert eq4(np.random.default_rng(0).permutation(100).astype(float), rate) == expected


def test_eq4_schedules():
    labels = np.zeros(300, int)
    scores = np.column_stack([np.full(300, 150.5), np.arange(300)])
    evidence = Evidence(labels, np.arange(300), labels, [Outcomes.of(scores, "top")] * 3, True)
    assert RULES["benjamini-hochberg"].thresholds(evidence, 0.1) == [290, 280]
    assert RULES["bonferroni"].thresholds(evidence, 0.1) == [290, 290]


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
