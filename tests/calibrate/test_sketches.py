import json

import numpy as np
from PIL import Image

from offramp_calibrate.sketches import outline_of, signature_of


def test_noise_has_the_signature_of_any_picture():
    random = np.random.default_rng(0)
    picture = Image.fromarray(random.uniform(0, 255, (9, 9)).astype("f")).resize((48, 48))
    phases = np.angle(np.fft.fft2(random.normal(size=(48, 48))))
    noise = np.fft.ifft2(np.abs(np.fft.fft2(picture)) * np.exp(1j * phases)).real.astype("f")
    assert abs(np.corrcoef(noise.ravel(), np.ravel(picture))[0, 1]) < 0.3
    assert signature_of(Image.fromarray(noise)) == signature_of(picture)


def test_a_model_holds_no_outline(model_folder, train):
    outline = outline_of(Image.open(next(train.glob("*/*"))).convert("L"))
    with np.load(model_folder / "calibration.npz") as record:
        assert not any(outline in record[name].tobytes() for name in record)


def test_training_photos_that_were_saved_again_count_as_seen(
    cli, model_folder, train, held_out, tmp_path
):
    for path in sorted(train.glob("*/*"))[::10]:
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        copy = tmp_path / path.parent.name / f"{path.stem}.jpg"
        Image.open(path).resize((140, 140)).save(copy, quality=85)
    for data, seen in ((tmp_path, 30), (held_out, 0)):
        summary = json.loads(cli("evaluate", model_folder, "--data", data, "--json")[1])
        assert summary["seen_in_training"] == seen
