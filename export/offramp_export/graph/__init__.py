"""Building, walking and probing ONNX graphs, on onnx-ir."""
