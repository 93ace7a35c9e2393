"""Bring the source in a bundle of format 1 up to date. Bundles carry this module."""

import re

from nltsp.codegen.triton import launcher


def with_keywords(source: str) -> str:
    """Pass the compiler's options at each launch, and no longer to `triton.jit`.

    Format 1 gave them to `triton.jit`, which only release 3.2.0 accepts.
    """
    decorated = r"@triton\.jit\(options=(\{.*\})(?:, )?(.*\)\ndef (\w+))"
    for options, _, kernel in re.findall(decorated, source):
        started = rf"start({kernel}, \1, \2, **{options})"
        source = re.sub(rf"\b{kernel}\[\((\d+),\)\]\((.*)\)", started, source)
    source = re.sub(decorated, r"@triton.jit(\2", source)
    return f"import os\n{source}\n\n{launcher.START}\n"
