from pathlib import Path

import pytest

from offramp_calibrate.copies import find_originals
from offramp_calibrate.samples import Picture


def originals(names, label="cat"):
    return find_originals(
        [Picture(Path(label, name), b"", b"", b"", False, (), label) for name in names]
    )


@pytest.mark.parametrize(
    "forms",
    [
        ["{}_jpg.rf.0a1b2c3d.jpg", "{}_jpg.rf.ffe0d1c2.jpg"],
        ["{}.jpg", "{}_aug_1.jpg", "{}_aug2.png"],
        ["{}.jpg", "{}_flipLR.JPG", "{}_180deg.JPG", "{}_new30degFlipLR.JPG"],
        ["{}-rot90-flipped.jpg", "{} mirrored.jpg", "{}_brightness_12.jpg"],
        ["{}.jpg", "aug_0_{}.jpg", "flipped_{}.jpg", "rot90_{}.jpg"],
        ["{}.jpg", "cat_original_{}.jpg_0f8e2a9c-1b2d-4c3e-8f4a-5b6c7d8e9f00.jpg"],
    ],
)
def test_copies_are_known_by_their_names(forms):
    found = originals([form.format(f"IMG_{photo}") for photo in range(30) for form in forms])
    assert found.are_many_copies
    assert len(set(found.of_each)) == 30
    assert len(set(found.of_each[: len(forms)])) == 1


@pytest.mark.parametrize("form", ["{}_jpg.rf.{:032x}.jpg", "leaf{}_aug_{}.jpg"])
def test_many_copies_of_a_few_photos(form):
    found = originals([form.format(photo, copy) for photo in range(4) for copy in range(50)])
    assert (len(set(found.of_each)), found.are_many_copies) == (4, True)


@pytest.mark.parametrize("form", ["cam{}_2023-aug-{}.jpg", "tree{}_rot_{}.jpg", "{}_shift_{}.jpg"])
def test_several_series_stay_apart(form):
    found = originals([form.format(series, photo) for series in range(10) for photo in range(30)])
    assert (len(set(found.of_each)), found.are_many_copies) == (300, False)


@pytest.mark.parametrize(
    "form", ["cat ({}).jpg", "leaf_rot_{}.jpg", "aug_{}.jpg", "{}_jpg.rf.0a1b.jpg", "carrot{}.png"]
)
def test_different_photos_stay_apart(form):
    found = originals([form.format(photo) for photo in range(30)])
    assert (len(set(found.of_each)), found.are_many_copies) == (30, False)


def test_a_name_is_not_shared_between_classes():
    cat, dog = (originals(["1_jpg.rf.0a.jpg"], label).of_each for label in ("cat", "dog"))
    assert cat != dog
