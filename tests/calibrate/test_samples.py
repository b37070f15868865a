import pytest
from PIL import Image

import tiny
from offramp.errors import DataError
from offramp_calibrate.samples import hash_of, pixels_of, read_pictures


@pytest.mark.parametrize(
    "change",
    [
        lambda path: Image.open(path).rotate(180).save(path),
        lambda path: path.write_bytes(b"BM"),
        lambda path: path.unlink(),
    ],
    ids=["edited", "damaged", "deleted"],
)
def test_a_file_that_changes_between_two_readings_is_named(model, tmp_path, change):
    paths = sorted(tiny.write_pictures(tmp_path, each=1).glob("*/*"))
    pictures = read_pictures(None, paths, model.recipe, model.device)
    change(paths[1])
    again = pixels_of(pictures, model.recipe, model.device)
    assert hash_of(next(again)) == pictures[0].hash
    with pytest.raises(DataError, match="changed while it was in use") as raised:
        next(again)
    assert str(paths[1]) in str(raised.value)
