"""What data sets call their training, validation and test parts."""

import re
from typing import Literal, NamedTuple

type Purpose = Literal["fit", "calibrate", "evaluate"]

PREFERRED_SPLITS = {"fit": ["train"], "calibrate": ["val"], "evaluate": ["test", "val", "train"]}
"""Those that each purpose may read, the best first."""

_WORDS = {
    "train": "train|training|trn",
    "val": "val|valid|validation|validate|validating|dev|eval|evaluation",
    "test": "test|testing|tst|holdout",
}
_FILLER = "set|data|dataset|images?|imgs?|split"


class SplitName(NamedTuple):
    split: str  # train, val or test
    rest: str  # its other words, such as the "seg" of seg_train, or the "bullet" of bullet_train


def split_name(name: str) -> SplitName | None:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in words if not re.fullmatch(_FILLER, word)]
    for split, spellings in _WORDS.items():
        rest = [word for word in words if not re.fullmatch(f"({spellings})({_FILLER})?", word)]
        if len(rest) < len(words):
            return SplitName(split, " ".join(rest))
    return None


def split_of(name: str) -> str | None:
    named = split_name(name)
    return named.split if named else None
