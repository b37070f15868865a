import numpy as np
import pytest

from benchmarks.promise.populations import scores_of
from offramp_calibrate.evidence import RISK, Evidence, route
from offramp_calibrate.forecast import Forecast, Stakes
from offramp_calibrate.planning import NoPlan, Planner, Space
from offramp_calibrate.plans import Candidate, stage_costs
from offramp_calibrate.rules import RULES

LABELS = np.arange(3000) % 5


def pool(*exits, labels=LABELS):
    """From the lane, skill and time of each. The last is the reference."""
    candidates = [Candidate(lane, i, reach, 0.1) for i, (lane, _, reach) in enumerate(exits)]
    return dict(zip(candidates, scores_of(labels, [each[1] for each in exits]), strict=True))


def plan_for(scores, labels=LABELS, rule="harms", alpha=0.01, rows=slice(None), **space):
    reference, labels = list(scores)[-1], labels[rows]
    scores = {exit: each[rows] for exit, each in scores.items()}
    images = Evidence.of_reference(labels, np.arange(len(labels)), scores[reference])
    planner = Planner(Space(list(scores), reference)._replace(**space), RULES[rule], alpha)
    return planner.settle(planner.propose(images, scores), images, scores)


def places(scores, **settings):
    return [list(scores).index(exit) for exit in plan_for(scores, **settings)[0].exits]


def test_the_promise_holds_however_many_exits_could_be_the_lucky_one():
    """Sixty rivals differ only in their noise. Each plan is scored on the whole population."""
    labels, random = np.arange(10_000) % 4, np.random.default_rng(0)
    rivals = [(lane, 3.5, 1 + lane / 1000) for lane in range(60)]
    scores, losses, times = pool(*rivals, ("big", 9, 20), labels=labels), [], []
    for _ in range(60):
        plan, evidence = plan_for(scores, labels, rows=random.integers(10_000, size=800))
        thresholds = RULES["harms"].thresholds(evidence, 0.01)
        leaves, answers = route(plan.outcomes(scores, "margin"), thresholds)
        right = scores[plan.reference].argmax(axis=1) == labels
        losses.append(right.mean() - np.mean(answers == labels))
        times.append(plan.mean_time(leaves))
    assert np.count_nonzero(np.array(losses) > 0.01) <= 4
    assert np.mean(times) < 6


def test_the_search_cannot_tell_which_of_two_like_exits_made_the_mistakes():
    """Their margins are the same, but one has its twenty surest answers wrong."""
    scores = pool(("a", 4, 1), ("b", 4, 1), ("big", 9, 20))
    first, second, reference = scores
    spoilt = scores[first].copy()
    surest = np.argsort(-spoilt.max(axis=1))[:20]
    spoilt[surest] = np.roll(spoilt[surest], 1, axis=1)
    forecast = Forecast(
        scores | {second: spoilt}, list(scores), reference, Stakes(0.01, 3000, LABELS)
    )
    clean, unlucky = (forecast.mean_time((x, reference), RISK, 20) for x in (first, second))
    assert unlucky == pytest.approx(clean, rel=0.15)


def test_a_stage_pays_only_for_what_it_adds():
    exits = list(pool((96, 1, 2), (96, 1, 3), (224, 1, 20)))
    assert stage_costs(exits) == pytest.approx([2.1, 1.1, 20.1])


def test_a_useful_exit_is_taken_and_one_that_is_sure_of_nonsense_is_not():
    assert places(pool((64, 0, 1), (96, 5, 2), (224, 8, 20))) == [1, 2]


def test_never_slower_than_the_reference():
    assert places(pool((160, 1, 15), (224, 8, 20))) == [1]


def test_lanes_of_any_backbone_run_in_the_order_of_their_cost():
    scores = pool((("b", 96), 6, 3), (("a", 224), 3, 0.4), (("b", 224), 12, 60))
    assert places(scores) == [1, 0, 2]


def test_a_cheap_exit_as_good_as_the_reference_stands_alone_on_part_of_the_risk():
    plan, evidence = plan_for(pool((64, 14, 1), (224, 14, 20)))
    assert ([exit.lane for exit in plan.exits], evidence.last_is_reference) == ([64], False)
    assert evidence.risk < RISK


def test_an_int8_lane_that_cannot_end_the_plan_goes_before_the_reference():
    assert places(pool(("int8", 4, 7), ("fp32", 8, 20))) == [0, 1]


def test_a_near_copy_of_the_reference_is_not_blended_with_weaker_exits():
    scores = pool((64, 3, 1), (96, 3, 1.5), ("int8", 0, 7), ("fp32", 4, 20))
    *_, copy, reference = exits = list(scores)
    scores[copy] = scores[reference] + 0.02 * scores[copy]
    first, second, third, last = plan_for(scores, named=[exits])[0].blends
    assert (first, last) == (0, 0)
    assert third < 0.05 < 0.3 < second


def test_few_images_give_the_reference_even_if_a_cheap_exit_looks_perfect():
    assert places(pool((64, 99, 1), (224, 99, 20)), rows=slice(60)) == [1]


def test_only_the_allowed_exits_end_a_plan():
    scores = pool((64, 14, 1), (224, 14, 20))
    assert places(scores, endings=list(scores)[1:]) == [0, 1]


@pytest.mark.parametrize("time", [7, 25])
@pytest.mark.parametrize(("skill", "reference"), [(14, "fp32"), (3, "int8")])
def test_a_substitute_is_the_reference_only_if_no_plan_holds_without_it(skill, reference, time):
    scores = pool((64, 2, 1), ("int8", skill, time), ("fp32", 14, 20))
    allowed = list(scores)[:2]
    plan, _ = plan_for(scores, exits=allowed, substitute=allowed[1])
    assert (plan.exits[-1].lane, plan.reference.lane) == ("int8", reference)


def test_named_exits_stay_even_if_they_are_useless():
    scores = pool((64, 0, 1), (224, 8, 20))
    assert places(scores, named=[list(scores)]) == [0, 1]


def test_a_rule_with_no_promise_keeps_no_exit_that_loses_more_than_alpha():
    scores = pool((96, 3, 1), (224, 8, 20))
    assert places(scores, rule="harms") == [0, 1]
    assert places(scores, rule="fixed") == [1]


@pytest.mark.parametrize(
    ("limit", "expected"), [(np.inf, [0, 1, 2]), (22, [0, 2]), (20.5, [2]), (20, None)]
)
def test_a_limit_on_the_slowest_path_drops_exits_and_never_the_promise(limit, expected):
    scores = pool((64, 3, 1), (128, 4.5, 4), (224, 9, 20))
    if expected:
        assert places(scores, limit=limit) == expected
    else:
        with pytest.raises(NoPlan):
            plan_for(scores, limit=limit)


def test_below_the_references_time_a_plan_that_ends_sooner_has_all_of_the_risk():
    plan, evidence = plan_for(pool((64, 3, 1), (128, 14, 4), (224, 14, 20)), limit=6)
    assert ([exit.lane for exit in plan.exits], plan.reference.lane) == ([64, 128], 224)
    assert evidence.risk == RISK
