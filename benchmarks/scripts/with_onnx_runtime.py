"""What a user would write: MODEL.onnx FOLDER, and `draft` to decode JPEGs at reduced scale."""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession(sys.argv[1])
size = session.get_inputs()[0].shape[2:0:-1]
for path in sorted(Path(sys.argv[2]).iterdir()):
    with Image.open(path) as image:
        if sys.argv[3:]:
            image.draft("RGB", size)
        pixels = np.asarray(image.convert("RGB").resize(size))
    print(path, session.run(None, {"image": pixels[np.newaxis]})[0].argmax(), flush=True)
