"""What a user would write in place of an export: FEATURES.onnx LIST.csv to a fitted linear head."""

import csv
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image
from sklearn.svm import LinearSVC

session = onnxruntime.InferenceSession(sys.argv[1])
size = session.get_inputs()[0].shape[2:0:-1]
rows = list(csv.DictReader(Path(sys.argv[2]).read_text(encoding="utf-8").splitlines()))
images = (np.asarray(Image.open(row["path"]).convert("RGB").resize(size)) for row in rows)
features = np.vstack([session.run(None, {"image": image[np.newaxis]})[0] for image in images])
LinearSVC().fit(features, [row["label"] for row in rows])
