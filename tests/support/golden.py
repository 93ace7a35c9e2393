"""Compare a text with the copy in `tests/golden`. `pytest --update-golden` writes the copies."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "golden"


class Golden:
    def __init__(self, updates):
        self._updates = updates

    def check(self, name, text):
        path, text = FOLDER / f"{name}.txt", text.rstrip() + "\n"
        if self._updates:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        remedy = "If the change is meant, run with --update-golden and read the diff."
        assert text == path.read_text(encoding="utf-8"), f"{name} has changed. {remedy}"


def digest(*texts):
    return hashlib.sha256("\0".join(map(str, texts)).encode()).hexdigest()[:10]
