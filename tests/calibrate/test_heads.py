import numpy as np
import pytest
from sklearn.linear_model import Ridge

from offramp_calibrate.classifiers import HEADS, LS_SVM
from offramp_calibrate.evidence import UNKNOWN
from offramp_calibrate.heads import ABSENT_SCORE, Trainer
from offramp_calibrate.least_squares import leave_group_out


def blobs(counts, width=30, seed=0, apart=1.0):
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(counts)), counts)
    centres = apart * random.normal(size=(len(counts), width))
    return (centres[labels] + random.normal(size=(len(labels), width))).astype(np.float32), labels


@pytest.mark.parametrize("width", [5, 60], ids=["more rows", "more columns"])
def test_shortcut_equals_refitting_without_each_group(width):
    random = np.random.default_rng(0)
    features, targets = random.normal(3, 1, (24, width)), random.normal(2, 1, (24, 3))
    weights, groups = random.uniform(0.2, 3, 24), random.integers(0, 15, 24)
    for penalty, scores in zip(
        (0.1, 4), leave_group_out(features, targets, weights, groups, (0.1, 4)), strict=True
    ):
        for group in set(groups):
            out = groups == group
            ridge = Ridge(penalty).fit(features[~out], targets[~out], weights[~out])
            np.testing.assert_allclose(scores[out], ridge.predict(features[out]), atol=1e-7)


@pytest.mark.parametrize("head", HEADS)
def test_copies_flatter_unless_grouped(head):
    features, labels = blobs([40, 40], width=200, apart=0)
    features, labels = np.repeat(features, 4, axis=0), np.repeat(labels, 4)

    def accuracy(groups):
        (scores,) = Trainer(labels, groups, 2).out_of_fold(features, head, [0.3])
        return np.mean(scores.argmax(axis=1) == labels)

    assert accuracy(np.arange(320)) > (0.7 if head == "knn" else 0.95)
    assert accuracy(np.arange(320) // 4) < 0.65


def test_weights_keep_a_rare_class_in_play():
    features, labels = blobs([950, 50], width=10, apart=0.5)

    def recall(balanced):
        trainer = Trainer(labels, np.arange(1000), 2, balanced)
        (scores,) = trainer.out_of_fold(features, LS_SVM, [1])
        return np.mean(scores.argmax(axis=1)[labels == 1] == 1)

    assert recall(balanced=True) > 0.7
    assert recall(balanced=False) < 0.3


def test_noisy_classes_want_a_larger_penalty():
    features, labels = blobs([100, 100], width=200, apart=0.12)
    trainer = Trainer(labels, np.arange(200), 2)
    weak, strong = map(trainer.misfit, trainer.out_of_fold(features, LS_SVM, [0.001, 4]))
    assert strong < weak


def test_unlabelled_images_are_scored_by_the_head_of_all_labelled_ones():
    features, labels = blobs([20, 20, 20])
    labels[50:] = UNKNOWN
    trainer = Trainer(labels, np.arange(60), 3)
    (scores,) = trainer.out_of_fold(features, LS_SVM, [1])
    np.testing.assert_allclose(scores[50:], trainer.fit(features, LS_SVM, 1).scores(features[50:]))
    assert (scores[50:].argmax(axis=1) == 2).all()


def test_a_class_without_images_never_wins():
    features, labels = blobs([20, 20])
    scores = Trainer(labels * 2, np.arange(40), 3).fit(features, LS_SVM, 1).scores(features)
    assert (scores[:, 1] == ABSENT_SCORE).all()
    assert (scores.argmax(axis=1) == labels * 2).all()


def test_two_folds_are_a_stratified_half():
    labels = np.repeat([0, 1, 2], [2, 5, 30])
    folds = Trainer(labels, np.arange(37), 3).folds(2)
    assert np.bincount(labels[folds == 0]).tolist() == [1, 3, 15]


def test_a_classifier_is_learnt_from_its_logits_and_a_class_seen_once_is_not_credited():
    random = np.random.default_rng(0)
    averages = random.uniform(0, 2, (200, 12)).astype("f")
    logits = averages @ random.normal(size=(12, 5)).astype("f")
    logits[:, 4] += np.sort(logits[:, :4].max(axis=1) - logits[:, 4])[:2].mean()
    labels = logits.argmax(axis=1)
    trainer = Trainer(labels, np.arange(200), 5, balanced=False, logits=logits)
    (scores,) = trainer.out_of_fold(np.sqrt(averages), LS_SVM, [0.01])
    wrong = scores.argmax(axis=1) != labels
    assert labels[wrong].tolist() == [4]
    assert (
        trainer.fit(np.sqrt(averages), LS_SVM, 0.01).scores(np.sqrt(averages)).argmax(axis=1)
        == labels
    ).all()
