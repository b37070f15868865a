"""Blocks of modern networks, written as PyTorch's exporters write them."""

import numpy as np

import tiny
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.imported import Imported

SIDE = 32
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def from_onnx(proto, name, size=None):
    return Backbone.of(Imported.of(proto), name, size)


class Net(tiny.Net):
    def __init__(self, shape=("batch", 3, SIDE, SIDE), seed=0):
        super().__init__(shape, seed)

    def backbone(self, output, size=None, **options):
        return from_onnx(self.model(output, **options), "tiny", size)

    def integers(self, *values):
        return self.constant(values, np.int64)

    def reshape(self, x, *shape, **attributes):
        return self.op("Reshape", x, self.integers(*shape), **attributes)

    def linear(self, x, inputs, outputs, name=None):
        weight = self.constant(self.random.normal(0, inputs**-0.5, (inputs, outputs)))
        bias = self.constant(self.random.normal(0, 0.1, outputs))
        return self.op("Add", self.op("MatMul", x, weight), bias, name=name)

    def norm(self, x, width, name=None):
        scale, bias = (self.constant(self.random.normal(mean, 0.1, width)) for mean in (1, 0))
        return self.op("LayerNormalization", x, scale, bias, name=name)

    def convnext(self, x, width, name):
        inner = self.op("Transpose", self.conv(x, width, width, groups=width), perm=TO_LAST)
        inner = self.linear(self.op("Erf", self.norm(inner, width)), width, width)
        return self.op("Add", self.op("Transpose", inner, perm=TO_FIRST), x, name=name)

    def mobile(self, x, width, name):
        inner = self.op("HardSwish", self.conv(x, width, 2 * width, 1))
        inner = self.conv(inner, 2 * width, 2 * width, groups=2 * width)
        inner = self.op("Clip", inner, self.constant(0), self.constant(6))
        return self.op("Add", x, self.conv(inner, 2 * width, width, 1), name=name)

    def dense_block(self, x, width, name):
        """Each layer joins all earlier outputs anew, the first layer only one."""
        outputs = [x]
        for count in (1, 2):
            joined = self.op("Concat", *outputs, axis=1)
            statistics = [self.constant(self.random.uniform(0.5, 1, count * width)) for _ in "1234"]
            inner = self.op("Relu", self.op("BatchNormalization", joined, *statistics))
            outputs.append(self.conv(inner, count * width, width))
        return self.conv(self.op("Concat", *outputs, axis=1), 3 * width, width, 1, name=name)

    def there_and_back(self, x, width, name):
        inner = self.op("Tanh", self.norm(self.op("Transpose", x, perm=TO_LAST), width))
        return self.op("Transpose", inner, perm=TO_FIRST, name=name)

    def tokens(self, width, batch):
        """Sixteen patches after a class token, for a batch that is a number or free."""
        patches = self.conv("input", 3, width, stride=SIDE // 4)
        lead = batch if isinstance(batch, int) else -1
        patches = self.op("Transpose", self.reshape(patches, lead, width, 16), perm=[0, 2, 1])
        token = self.constant(self.random.normal(0, 1, (1, 1, width)))
        count = self.integers(batch) if lead > 0 else self.op("Shape", "input", end=1)
        token = self.op("Expand", token, self.op("Concat", count, self.integers(1, 1), axis=0))
        positions = self.constant(self.random.normal(0, 1, (1, 17, width)))
        joined = self.op("Concat", token, patches, axis=1)
        return self.op("Add", joined, positions, name="embedded"), count

    def attention(self, x, width, count, name):
        def shaped(tensor, *rest):
            shape = self.op("Concat", count, self.integers(*rest), axis=0)
            return self.op("Reshape", tensor, shape)

        def heads(perm):
            split = shaped(self.linear(normed, width, width), 17, 2, width // 2)
            return self.op("Transpose", split, perm=perm)

        normed = self.norm(x, width)
        weights = self.op("Softmax", self.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])))
        mixed = self.op("MatMul", weights, heads([0, 2, 1, 3]))
        mixed = shaped(self.op("Transpose", mixed, perm=[0, 2, 1, 3]), 17, width)
        return self.op("Add", x, self.linear(mixed, width, width), name=name)


KINDS = ["residual", "squeeze_excite", "inception", "convnext", "mobile", "dense_block"]


def resnet(shape=("batch", 3, SIDE, SIDE), size=None):
    net = Net(shape)
    return net.backbone(tiny.resnet(net, channels=shape[1]), size)


def of_kind(kind, width=16):
    """Its blocks end at stem, one and two."""
    net = Net()
    x = net.down("input", 3, width, "stem")
    for name in ("one", "two"):
        x = getattr(net, kind)(x, width, name)
    return net.backbone(x)


def transformer(batch="batch"):
    net = Net((batch, 3, SIDE, SIDE))
    x, count = net.tokens(8, batch)
    x = net.norm(net.attention(net.attention(x, 8, count, "one"), 8, count, "two"), 8, "normed")
    return net.backbone(net.op("Gather", x, net.constant(0, np.int64), axis=1))
