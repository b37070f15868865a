import numpy as np
import pytest

from offramp_calibrate.evidence import Evidence, Outcomes
from offramp_calibrate.planning import Candidate, Planner, stage_costs

LABELS = np.arange(3000) % 5
EASE = np.random.default_rng(0).gamma(4, 0.25, (3000, 1)) * np.eye(5)[LABELS]


def candidate(size, depth, skill, reach, precision="fp32", **more):
    noise = np.random.default_rng([size, depth]).normal(size=EASE.shape)
    return Candidate(
        size, depth, precision, (skill * EASE + noise) / (1 + skill), reach, 0.1, **more
    )


def best_plan(candidates, reference, count=3000):
    candidates = [Candidate(**{**vars(c), "scores": c.scores[:count]}) for c in candidates]
    reference = candidates[reference]
    answers = Outcomes.of(reference.scores, "margin").answers
    evidence = Evidence(LABELS[:count], np.arange(count), answers, [], True)
    plan = Planner(evidence, reference, "harms", 0.01).search(candidates)[0]
    return [candidates.index(exit) for exit in plan.exits], plan


def test_a_stage_pays_only_for_what_it_adds():
    exits = (candidate(96, 1, 1, 2), candidate(96, 2, 1, 3), candidate(224, 2, 1, 20))
    assert stage_costs(exits) == pytest.approx([2.1, 1.1, 20.1])


def test_a_useful_exit_is_taken_and_a_useless_one_is_not():
    exits, plan = best_plan(
        [candidate(64, 1, 0, 1), candidate(96, 1, 5, 2), candidate(224, 1, 8, 20)], 2
    )
    assert exits == [1, 2]
    assert plan.cost < 10


def test_never_slower_than_the_reference():
    exits, plan = best_plan([candidate(160, 1, 1, 15), candidate(224, 1, 8, 20)], 1)
    assert (exits, plan.cost) == ([1], pytest.approx(20.1))


def test_a_cheap_exit_as_good_as_the_reference_stands_alone():
    assert best_plan([candidate(64, 1, 12, 1), candidate(224, 1, 8, 20)], 1)[0] == [0]


@pytest.mark.parametrize(("skill", "expected"), [(8, [0]), (3, [1])])
def test_int8_is_kept_only_if_it_fits_the_budget(skill, expected):
    pair = [candidate(224, 1, skill, 10, "int8"), candidate(224, 1, 8, 20)]
    assert best_plan(pair, 1)[0] == expected


def test_few_images_give_the_reference_even_if_a_cheap_exit_looks_perfect():
    assert best_plan([candidate(64, 1, 99, 1), candidate(224, 1, 99, 20)], 1, count=60)[0] == [1]


def test_two_middling_exits_blend_into_a_last_one():
    pool = [candidate(96, 1, 6.5, 2), candidate(128, 1, 6.5, 3), candidate(224, 1, 8, 50)]
    exits, plan = best_plan(pool, 2)
    assert (exits, plan.blends) == ([0, 1], [False, True])


def test_the_users_classifier_ends_every_plan_unblended():
    pool = [candidate(64, 1, 12, 1, may_end=False), candidate(224, 1, 8, 20, is_classifier=True)]
    exits, plan = best_plan(pool, 1)
    assert (exits, plan.blends) == ([0, 1], [False, False])


def test_a_rule_with_no_promise_does_not_pick_a_useless_exit():
    useless, reference = candidate(64, 1, 0, 1), candidate(224, 1, 8, 20)
    answers = reference.scores.argmax(axis=1)
    planner = Planner(
        Evidence(LABELS, np.arange(3000), answers, [], True), reference, "fixed", 0.01
    )
    assert planner.search([useless, reference])[0].exits == (reference,)


def test_int8_may_go_before_the_users_classifier_which_then_starts_over():
    pool = [
        candidate(224, 1, 12, 10, "int8", may_end=False),
        candidate(224, 2, 8, 20, is_classifier=True),
    ]
    assert stage_costs(tuple(pool)) == pytest.approx([10.1, 20.1])
    assert best_plan(pool, 1)[0] == [0, 1]
