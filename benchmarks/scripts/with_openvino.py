"""The same in OpenVINO's throughput mode, where decoding overlaps with inference."""

import os
import sys
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or importing it reports home

import numpy as np
import openvino
from PIL import Image

settings = {"PERFORMANCE_HINT": "THROUGHPUT", "CACHE_DIR": f"{sys.argv[1]}.cache"}
model = openvino.Core().compile_model(sys.argv[1], "CPU", settings)
size = tuple(model.input().shape)[2:0:-1]
queue = openvino.AsyncInferQueue(model, 2 * model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
queue.set_callback(
    lambda done, path: print(path, done.get_output_tensor(0).data.argmax(), flush=True)
)
for path in sorted(Path(sys.argv[2]).iterdir()):
    with Image.open(path) as image:
        if sys.argv[3:]:
            image.draft("RGB", size)
        pixels = np.array(image.convert("RGB").resize(size))
    queue.start_async([pixels[np.newaxis]], path)
queue.wait_all()
