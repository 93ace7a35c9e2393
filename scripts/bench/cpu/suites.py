"""The shapes that the benchmarks tune."""


def conv(size: int, ci: int, co: int, keys: str = "") -> str:
    return f"conv2d:h={size},w={size},ci={ci},co={co},{keys}".rstrip(",")


def depthwise(size: int, c: int, keys: str = "") -> str:
    return f"depthwise_conv2d:h={size},w={size},c={c},{keys}".rstrip(",")


SUITES = {
    "resnet18": [
        conv(224, 3, 64, "k=7,stride=2"),
        conv(56, 64, 64),
        *(
            spec
            for size, c in [(56, 64), (28, 128), (14, 256)]
            for spec in (
                conv(size, c, 2 * c, "stride=2"),
                conv(size, c, 2 * c, "k=1,stride=2"),
                conv(size // 2, 2 * c, 2 * c),
            )
        ),
    ],
    "networks": [
        # ResNet-50
        *(conv(size, c, c) for size, c in [(56, 64), (28, 128), (14, 256), (7, 512)]),
        conv(14, 256, 256, "n=8"),
        conv(7, 512, 512, "n=8"),
        conv(224, 3, 64, "k=7,stride=2"),
        conv(28, 256, 256, "stride=2"),
        conv(56, 64, 256, "k=1"),
        conv(14, 1024, 256, "k=1"),
        conv(7, 512, 2048, "k=1"),
        conv(28, 512, 128, "k=1,n=8"),
        "matmul:m=8,n=1000,k=2048",
        # VGG
        conv(224, 3, 64),
        conv(112, 128, 128),
        conv(28, 512, 512),
        # MobileNetV2
        conv(56, 24, 144, "k=1"),
        conv(14, 576, 96, "k=1"),
        depthwise(112, 32),
        depthwise(56, 144, "stride=2"),
        depthwise(14, 576),
        depthwise(7, 960),
        depthwise(28, 192, "n=8"),
        # YOLO
        conv(52, 128, 256),
        conv(19, 256, 512),
        conv(13, 1024, 255, "k=1"),
        # BERT, also at 197 tokens
        "matmul:m=128,n=768,k=768",
        "matmul:m=128,n=768,k=3072",
        "matmul:m=197,n=3072,k=768",
        "matmul:m=1024,n=768,k=768",
        "batch_matmul:b=12,m=128,n=128,k=64",
        "batch_matmul:b=12,m=197,n=64,k=197",
    ],
}

AGAINST_METASCHEDULE = [
    conv(56, 64, 64),
    conv(28, 256, 256, "stride=2"),
    "matmul:m=128,n=768,k=768",
]
OVER_SEEDS = [conv(28, 128, 128), "matmul:m=197,n=768,k=768"]
GROWING = [conv(56, 64, 64, f"n={n}") for n in (8, 80, 800)]
FOR_LATENCY = [conv(56, 64, 64), depthwise(14, 576), "matmul:m=128,n=768,k=768"]
# For the model's benchmark: from YOLO, MobileNetV1 and ViT, which no dataset has.
UNSEEN = [
    conv(26, 256, 256),
    conv(52, 64, 128, "stride=2"),
    conv(13, 1024, 255, "k=1"),
    depthwise(28, 256),
    "matmul:m=50,n=2304,k=768",
    "batch_matmul:b=12,m=197,n=64,k=197",
]
FOR_THE_PLUG_IN = [conv(26, 128, 128), "matmul:m=96,n=1024,k=512"]
