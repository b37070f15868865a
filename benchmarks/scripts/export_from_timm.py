"""python export_from_timm.py NAME FILE: a network of timm's as an ONNX file."""

import sys

import timm
import torch

network = timm.create_model(sys.argv[1], pretrained=True).eval()
torch.onnx.export(
    network, (torch.zeros(2, 3, 224, 224),), sys.argv[2],
    dynamo=False, opset_version=18, input_names=["images"], dynamic_axes={"images": {0: "batch"}},
)  # fmt: skip
