"""Running stages on an NVIDIA GPU, with nothing but onnxruntime-gpu and NumPy."""
