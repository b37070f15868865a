"""Small networks and pictures, made on the spot."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

SIDE = 96
CLASSES = ("diagonal", "horizontal", "vertical")


class Net:
    """Builds an ONNX graph with seeded weights. Tensors and nodes take the names given."""

    def __init__(self, shape=("batch", 3, SIDE, SIDE), seed=0):
        self.shape, self.random = shape, np.random.default_rng(seed)
        self.nodes, self.weights = [], []

    def constant(self, value, dtype=np.float32):
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, op_type, *inputs, name=None, **attributes):
        name = name or f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def conv(self, x, inputs, outputs, kernel=3, stride=1, groups=1, name=None):
        shape = (outputs, inputs // groups, kernel, kernel)
        weight = self.random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        bias = self.random.normal(0, 0.05, outputs)
        attributes = {"strides": [stride] * 2, "pads": [kernel // 2] * 4, "group": groups}
        return self.op(
            "Conv", x, self.constant(weight), self.constant(bias), name=name, **attributes
        )

    def down(self, x, inputs, outputs, name=None):
        return self.op("Relu", self.conv(x, inputs, outputs, stride=2), name=name)

    def residual(self, x, width, name):
        inner = self.op("Relu", self.conv(x, width, width), name=f"{name}_inner")
        total = self.op("Add", x, self.conv(inner, width, width), name=f"{name}_sum")
        return self.op("Relu", total, name=name)

    def squeeze_excite(self, x, width, name):
        gate = self.op("Sigmoid", self.conv(self.op("GlobalAveragePool", x), width, width, 1))
        return self.op("Mul", x, gate, name=name)

    def inception(self, x, width, name):
        branches = [self.op("Relu", self.conv(x, width, width // 2, kernel)) for kernel in (1, 3)]
        return self.op("Concat", *branches, axis=1, name=name)

    def dense(self, x, width, classes):
        flat = self.op("Flatten", self.op("GlobalAveragePool", x))
        weight = self.constant(self.random.normal(0, 1, (width, classes)))
        return self.op("MatMul", flat, weight, name="logits")

    def model(self, output, opset=18):
        image = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, self.shape)
        result = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "tiny", [image], [result], self.weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        )

    def save(self, output, path, **options):
        onnx.save(self.model(output, **options), path)
        return path


def resnet(net, x="input", channels=3):
    """Its blocks end at stem, block1, down, block2 and block3, which has 32 channels."""
    x = net.residual(net.down(x, channels, 16, "stem"), 16, "block1")
    return net.residual(net.residual(net.down(x, 16, 32, "down"), 32, "block2"), 32, "block3")


def picture(label, random, side=SIDE):
    """Stripes in the class's direction, from plain to drowned in noise."""
    y, x = np.mgrid[:side, :side] / side
    along = {"diagonal": (x + y) * 0.7, "horizontal": y, "vertical": x}[label]
    stripes = np.sin(random.uniform(40, 90) * along + random.uniform(0, 7))[..., np.newaxis]
    tint = random.uniform(90, 160, 3)
    pixels = tint + random.uniform(2, 45) * stripes + random.normal(0, 35, (side, side, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def write_pictures(root, each, seed=0, names=CLASSES):
    """A folder of class folders. `names` may rename the classes, or leave out the last."""
    random = np.random.default_rng(seed)
    for label, name in zip(CLASSES, names, strict=False):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            Image.fromarray(picture(label, random)).save(root / name / f"{seed}_{number:03}.bmp")
    return root
