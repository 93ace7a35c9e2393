"""Layers of real networks, for the datasets. The split is by network, and is never changed.

A layer of a held-out network is in no other network. The networks that the benchmarks tune are held
out or absent, so that the pretrained model has seen none of their shapes.
"""

from scripts.bench.cpu.suites import conv, depthwise


def matmul(m: int, n: int, k: int, keys: str = "") -> str:
    return f"matmul:m={m},n={n},k={k},{keys}".rstrip(",")


def scores(heads: int, tokens: int, size: int) -> str:
    return f"batch_matmul:b={heads},m={tokens},n={tokens},k={size}"


def values(heads: int, tokens: int, size: int) -> str:
    return f"batch_matmul:b={heads},m={tokens},n={size},k={tokens}"


RELU, SILU, GELU = (f"bias=1,act={name}" for name in ("relu", "silu", "gelu"))

HELD_OUT = {
    "resnet50": [
        *(conv(size, c, c, RELU) for size, c in [(56, 64), (28, 128), (14, 256), (7, 512)]),
        conv(224, 3, 64, f"k=7,stride=2,{RELU}"),
        conv(28, 256, 256, f"stride=2,{RELU}"),
        conv(56, 256, 64, f"k=1,{RELU}"),
        conv(28, 128, 512, "k=1,bias=1"),
        conv(14, 1024, 256, f"k=1,{RELU}"),
        conv(7, 512, 2048, "k=1,bias=1"),
    ],
    "mobilenet_v2": [
        conv(224, 3, 32, f"stride=2,{RELU}"),
        conv(56, 24, 144, f"k=1,{RELU}"),
        conv(14, 576, 96, "k=1,bias=1"),
        conv(7, 320, 1280, f"k=1,{RELU}"),
        depthwise(112, 32, RELU),
        depthwise(56, 144, f"stride=2,{RELU}"),
        depthwise(14, 576, RELU),
    ],
    "resnext50": [
        conv(56, 128, 128, f"groups=32,{RELU}"),
        conv(14, 512, 512, f"groups=32,{RELU}"),
        conv(28, 512, 256, f"k=1,{RELU}"),
    ],
    "bert_base": [
        matmul(128, 768, 768, "bias=1"),
        matmul(128, 3072, 768, GELU),
        matmul(128, 768, 3072, "bias=1"),
        scores(12, 128, 64),
        values(12, 128, 64),
    ],
}

TRAINING = {
    "alexnet": [
        conv(224, 3, 64, f"k=11,stride=4,pad=2,{RELU}"),
        conv(27, 64, 192, f"k=5,{RELU}"),
        conv(13, 192, 384, RELU),
        conv(13, 256, 256),
        matmul(1, 1000, 4096, "bias=1"),
        "max_pool2d:h=55,w=55,c=64,pad=0",
    ],
    "googlenet": [
        conv(28, 96, 128, RELU),
        conv(14, 112, 224),
        conv(14, 160, 320, RELU),
        conv(7, 192, 384, RELU),
        conv(7, 160, 320, "n=4"),
        conv(28, 192, 96, f"k=1,{RELU}"),
        conv(14, 480, 192, "k=1"),
        conv(7, 832, 384, f"k=1,{RELU}"),
    ],
    "inception_v3": [
        conv(299, 3, 32, f"stride=2,pad=0,{RELU}"),
        conv(149, 32, 32, "pad=0"),
        conv(35, 48, 64, "k=5"),
        conv(35, 96, 96, RELU),
        conv(17, 768, 192, "k=1"),
        conv(17, 192, 320, "stride=2,pad=0"),
        conv(8, 448, 384, RELU),
        conv(8, 2048, 448, f"k=1,{RELU}"),
        "avg_pool2d:h=35,w=35,c=288,stride=1",
    ],
    "densenet121": [
        conv(56, 128, 32),
        conv(28, 128, 32, "layout=nchw"),
        conv(56, 160, 128, f"k=1,{RELU}"),
        conv(14, 992, 128, "k=1,n=2"),
    ],
    "squeezenet": [
        conv(55, 16, 64, RELU),
        conv(13, 64, 256, "n=8"),
        conv(13, 512, 1000, f"k=1,{RELU}"),
        conv(27, 256, 32, "k=1,layout=nchw"),
    ],
    "efficientnet_b0": [
        depthwise(28, 240, f"k=5,{SILU}"),
        depthwise(14, 480, SILU),
        depthwise(14, 672, "k=5,stride=2"),
        depthwise(7, 1152, "n=4"),
        conv(28, 40, 240, f"k=1,{SILU}"),
        conv(14, 672, 112, "k=1"),
        conv(7, 192, 1152, f"k=1,{SILU}"),
    ],
    "mobilenet_v3": [
        depthwise(112, 64, f"stride=2,{RELU}"),
        depthwise(56, 72, RELU),
        depthwise(14, 184),
        conv(112, 16, 64, f"k=1,{RELU}"),
        conv(14, 80, 200, "k=1"),
    ],
    "regnet_x": [
        conv(28, 64, 64, f"groups=4,{RELU}"),
        conv(14, 152, 152, "groups=19"),
        conv(28, 160, 160, "groups=10,stride=2"),
        conv(14, 160, 400, "k=1,stride=2"),
    ],
    "convnext_tiny": [
        conv(224, 3, 96, "k=4,stride=4,pad=0,bias=1"),
        depthwise(28, 192, "k=7,bias=1"),
        conv(14, 384, 768, "k=2,stride=2,pad=0"),
        matmul(3136, 384, 96, GELU),
        matmul(49, 768, 3072),
    ],
    "wide_resnet_cifar": [
        conv(32, 160, 160),
        conv(16, 320, 320, RELU),
        conv(8, 640, 640),
        conv(32, 160, 320, "stride=2"),
    ],
    "deeplab_v3": [conv(33, 128, 128, "dilation=2,pad=2"), conv(65, 48, 48, RELU)],
    "dcgan": [
        "conv2d_transpose:h=8,w=8,ci=256,co=128",
        f"conv2d_transpose:h=16,w=16,ci=128,co=64,{RELU}",
        conv(32, 64, 128, "k=4,stride=2,pad=1"),
    ],
    "resnet3d": ["conv3d:d=4,h=14,w=14,ci=64,co=128"],
    "whisper_tiny": [
        f"conv1d:w=1000,ci=80,co=384,{GELU}",
        matmul(1500, 384, 384, "bias=1"),
        matmul(5, 1536, 384),
    ],
    "deit_small": [
        matmul(197, 1152, 384, "bias=1"),
        matmul(197, 384, 1536),
        scores(6, 197, 64),
        "softmax:m=1182,n=197",
        "layer_norm:m=1576,n=384",
    ],
    "swin_tiny": [
        matmul(784, 576, 192),
        scores(192, 49, 32),
        values(96, 49, 32),
        "attention:b=48,m=49,n=49,d=32",
    ],
    "gpt2_medium": [
        matmul(64, 1024, 1024, "bias=1"),
        matmul(32, 4096, 1024, GELU),
        values(16, 256, 64),
        "attention:b=16,m=96,n=96,d=64",
    ],
    "tinyllama": [
        matmul(16, 2048, 2048),
        matmul(1, 5632, 2048),
        matmul(100, 256, 2048),
        "rms_norm:m=256,n=2048",
    ],
}
