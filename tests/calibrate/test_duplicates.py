import numpy as np
from PIL import Image

from offramp_calibrate.duplicates import find_groups, likely_classes
from offramp_calibrate.evidence import UNKNOWN
from offramp_calibrate.scaling import Scaling
from offramp_calibrate.sketches import outline_of

RANDOM = np.random.default_rng(0)


def groups_of(features, named=None):
    count = len(features)
    outlines = RANDOM.integers(0, 256, (count, 32), np.uint8)
    unit = Scaling.of(features).apply(features)
    return find_groups(np.zeros(count, int), outlines, named or [frozenset()] * count, unit)


def test_crops_of_a_photo_share_a_group():
    crops = np.repeat(RANDOM.normal(size=(20, 300)), 5, axis=0) + RANDOM.normal(0, 0.5, (100, 300))
    assert groups_of(crops).tolist() == (np.arange(100) // 5).tolist()


def test_images_that_vary_in_few_ways_do_not_melt_into_one_group():
    groups = groups_of(RANDOM.normal(size=(400, 4)) @ RANDOM.normal(size=(4, 60)))
    assert np.bincount(groups).max() <= 12


def test_named_groups_are_joined():
    named = [frozenset(names) for names in ([b"a"], [b"b"], [b"a", b"b"], [b"c"], [], [b"c"])]
    assert groups_of(np.eye(6), named).tolist() == [0, 0, 0, 1, 2, 1]


def test_chance_likenesses_do_not_fuse_named_groups():
    named = [frozenset([b"%d" % (row // 100)]) for row in range(400)]
    groups = groups_of(RANDOM.normal(size=(400, 4)) @ RANDOM.normal(size=(4, 60)), named)
    assert groups.tolist() == (np.arange(400) // 100).tolist()


def test_frames_of_long_videos_are_found_from_their_pixels():
    outlines = []
    for _ in range(3):
        scene = Image.fromarray(RANDOM.integers(0, 256, (8, 16, 3), np.uint8)).resize((200, 96))
        for shift in range(60):
            frame = np.asarray(scene)[:, shift : shift + 96] + RANDOM.normal(0, 4, (96, 96, 3))
            outlines.append(
                list(outline_of(Image.fromarray(frame.clip(0, 255).astype(np.uint8)).convert("L")))
            )
    groups = find_groups(np.zeros(180, int), np.array(outlines, np.uint8), [frozenset()] * 180)
    assert groups.tolist() == (np.arange(180) // 60).tolist()


def test_an_unlabelled_image_joins_the_class_of_its_neighbour():
    features = np.array([[1, 0], [0, 1], [0.1, 0.99], [0.99, 0.1]])
    assert likely_classes(np.array([4, 7, UNKNOWN, UNKNOWN]), features).tolist() == [4, 7, 7, 4]
