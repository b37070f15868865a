import numpy as np

from offramp_calibrate.evidence import UNKNOWN, alarms


def test_any_of_a_floors_labels_is_an_alarm_and_unlabelled_images_do_not_count():
    labels = np.array([1, 1, 2, 2, 0, 0, 0, UNKNOWN])
    answers = np.array([2, 0, 2, UNKNOWN, 1, 0, UNKNOWN, 1])
    caught, false = alarms(np.array([1, 2]), labels, answers)
    assert (caught.tolist(), false.tolist()) == ([True, False, True, False], [True, False, False])
