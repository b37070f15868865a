"""Altered copies of one photo, as augmentation tools write them, known by their file names.

A copy that is turned, mirrored and cropped can be too unlike its photo for `duplicates.py` to
find, yet a head that has seen one copy knows the others.
"""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from offramp_calibrate.samples import Picture

_ALTERATION = (
    r"(?:aug(?:mented|mentation)?|(?:new)?\d{1,3}deg|[hv]?flip(?:ped|lr|tb|ud|[hv])?"
    r"|mirror(?:ed)?|rot(?:ated?|ation)?|zoom(?:ed)?|shift(?:ed)?|shear(?:ed)?|blur(?:red)?"
    r"|nois[ey]|bright(?:ness|er)?|contrast){1,3}(?:[ _-]?\d+)?"
)
_NAMES_OF_COPIES = [
    re.compile(r"(.+)\.rf\.[0-9a-f]+"),  # Roboflow
    re.compile(r".+_original_(.+)\.\w+_[0-9a-f]{8}(?:-[0-9a-f]+){4}"),  # Augmentor
    re.compile(rf"(.+?)(?:[ _.-]{_ALTERATION}){{1,6}}", re.IGNORECASE),
    re.compile(rf"{_ALTERATION}[ _-](.*[^\d _-].*)", re.IGNORECASE),  # before more than a number
]
_SURE_SIGN = re.compile(r"\.rf\.|_original_|(?<!20\d\d.)aug|flip|mirror", re.IGNORECASE)
_MANY = 0.25  # of the images
_FEW_COPIES = 8


class Originals(NamedTuple):
    of_each: list[Hashable]  # the same for a photo and its copies
    are_many_copies: bool


def find_originals(pictures: Sequence[Picture]) -> Originals:
    """Other folders and classes may use a photo's name too, so each is taken by itself."""
    places = [(picture.path.parent, picture.label) for picture in pictures]
    names = [_original_name(picture.path.stem) for picture in pictures]
    in_place, namesakes = Counter(places), Counter(zip(places, names, strict=True))
    stems = set(zip(places, (picture.path.stem for picture in pictures), strict=True))
    originals: list[Hashable] = []
    copies = 0
    for picture, place, name in zip(pictures, places, names, strict=True):
        count, stem = namesakes[place, name], picture.path.stem
        # leaf_rot_1 to leaf_rot_500 are different leaves, and 2023_aug_1 and on are days.
        is_proven = (place, name) in stems or bool(_SURE_SIGN.search(stem))
        is_series = count > max(_FEW_COPIES, is_proven * in_place[place] / 2)
        originals.append(picture.path if is_series else (place, name))
        copies += not is_series and count > 1 and name != stem
    return Originals(originals, copies > _MANY * len(pictures))


def _original_name(stem: str) -> str:
    matches = (pattern.fullmatch(stem) for pattern in _NAMES_OF_COPIES)
    return next((match[1] for match in matches if match), stem)
