"""The kinds of head: a scikit-learn classifier, and how it gives one score a class."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC, LinearSVC

from offramp_calibrate.evidence import Floats

LS_SVM, REGRESSION = "ls-svm", "regression"
_TREES, _NEIGHBOURS = 100, 5
_LOGISTIC_C = 100  # unit-length features need large weights to give confident posteriors


class Settings(NamedTuple):
    penalty: float
    seed: int
    class_size: int  # the median number of training images in a class

    @property
    def c(self) -> float:
        """½|w|² + C × loss has the same minimum as loss + |w|² / 2C."""
        return 0.5 / self.penalty


def _decisions(classifier: Any, features: Floats) -> Floats:
    """For two classes scikit-learn gives only the second's."""
    decision: Floats = classifier.decision_function(features)
    return np.column_stack([-decision, decision]) if decision.ndim == 1 else decision


def _logits(classifier: Any, features: Floats) -> Floats:
    """Their softmax is the classifier's posterior."""
    return _decisions(classifier, features) * logit_scale(len(classifier.classes_))


def logit_scale(class_count: int) -> float:
    return 0.5 if class_count == 2 else 1


def _vote_shares(classifier: Any, features: Floats) -> Floats:
    return np.asarray(classifier.predict_proba(features))


class Kind(NamedTuple):
    make: Callable[[Settings], Any]
    scores: Callable[[Any, Floats], Floats] = _decisions
    vote: float = 0  # if it counts votes, what one of them adds to a score
    stores_images: bool = False  # whether it compares an image with those it was fitted on


HEADS = {
    LS_SVM: Kind(lambda s: RidgeClassifier(s.penalty, solver="cholesky")),
    "linear-svm": Kind(lambda s: LinearSVC(C=s.c, random_state=s.seed)),
    "rbf-svm": Kind(lambda s: SVC(C=s.c), vote=1, stores_images=True),
    "random-forest": Kind(
        lambda s: RandomForestClassifier(_TREES, random_state=s.seed, n_jobs=-1),
        _vote_shares,
        vote=1 / _TREES,
    ),
    "logistic": Kind(
        lambda s: LogisticRegression(alpha=1 / (_LOGISTIC_C * s.c), max_iter=300), _logits
    ),
    "knn": Kind(
        lambda s: KNeighborsClassifier(min(_NEIGHBOURS, s.class_size)),
        _vote_shares,
        vote=1 / _NEIGHBOURS,
        stores_images=True,
    ),
}

# Where a classifier is to be reproduced, the least-squares head learns its scores, not its labels.
KINDS = HEADS | {
    REGRESSION: Kind(
        lambda s: Ridge(s.penalty, solver="cholesky"), lambda ridge, x: np.asarray(ridge.predict(x))
    )
}
