"""Damage a sample, in its bytes or in its structure: JSON, lines, gzip, zip and numpy's arrays."""

import base64
import copy
import gzip
import io
import json
import re
import warnings
import zipfile
from contextlib import suppress

import numpy as np

WHOLES = [
    0,
    1,
    -1,
    2,
    3,
    7,
    64,
    255,
    1000,
    10**5,
    -(2**31),
    2**31 - 1,
    2**40,
    2**62,
    2**63,
    10**400,
]
FRACTIONS = [0.0, -0.5, 1e-320, 1e-299, 1e-30, 1e10, 1e30, 1e299, 1e308, np.inf, np.nan]
PIECES = [
    *"=,:;.-+_ \t\n\r\0/\\\"'[]{}()*x%$~é٣²×\ufeff\u2028\udc80\ud800",
    *(
        "..",
        "../",
        "1e9",
        "nan",
        "inf",
        "0x10",
        "\uff19",
        "9" * 30,
        "9" * 400,
        "9" * 5000,
        "~nobody",
    ),
]
_MARK = "@@"  # around JSON text that `json.dumps` could not write


class Mutator:
    """`rng` is a `random.Random`."""

    def __init__(self, rng):
        self.rng = rng

    def some(self, change, value):
        for _ in range(self.rng.choice([1, 1, 1, 2, 3, 6])):
            value = change(value)
        return value

    def text(self, text):
        rng, words = self.rng, re.findall(r"\d+|[^\W\d]+|.", text, re.DOTALL) or [""]
        at, numbers = rng.randrange(len(words)), [n for n, w in enumerate(words) if w.isdecimal()]
        match rng.randrange(8):
            case 0 | 1 | 2 if numbers:
                words[rng.choice(numbers)] = str(rng.choice([*WHOLES, *range(20)]))
            case 3:
                del words[at : at + rng.choice([1, 4, 1000])]
            case 4:
                words[at] = rng.choice(words)
            case 5 if len(text) < 10_000:
                words[at:at] = words[at : at + rng.choice([1, 4])] * rng.choice([1, 30, 30_000])
            case _:
                words.insert(at, rng.choice(PIECES))
        return "".join(words)

    def bytes(self, data):
        rng = self.rng
        # A zip's directory is at its end, and most other headers are at the start.
        near = rng.randrange(min(len(data), 200) + 1)
        at = rng.choice([near, len(data) - near, *[rng.randrange(len(data) + 1)] * 2])
        count, other = rng.choice([1, 1, 2, 4, 64]), rng.randrange(len(data) + 1)
        piece = rng.choice(PIECES).encode(errors="surrogatepass")
        put = rng.choice([rng.randbytes(count), b"\xff" * count, bytes(count), piece])
        return rng.choice(
            [
                data[:at],
                data[:at] + data[at + count :],
                data[:at] + put + data[at:],
                data[:at] + data[other : other + 8 * count] + data[at:],
                *[data[:at] + put + data[at + len(put) :]] * 4,
            ]
        )

    def value(self, root):
        """One place in some JSON values. Each field is as likely, however often it occurs."""
        box, fields = [copy.deepcopy(root)], {}
        waiting = [(box, 0, ())]
        for holder, key, name in waiting:
            fields.setdefault(name, []).append((holder, key))
            if isinstance(inner := holder[key], dict):
                waiting += [(inner, each, (*name, each)) for each in inner]
            elif isinstance(inner, list):
                waiting += [(inner, at, (*name, min(at, 4))) for at in range(min(len(inner), 999))]
        holder, key = self.rng.choice(self.rng.choice([*fields.values()]))
        if holder is not box and self.rng.random() < 0.08:
            del holder[key]
        elif self.rng.random() < 0.15:
            others = [h[k] for h, k, _ in waiting if type(h[k]) is type(holder[key])]
            holder[key] = copy.deepcopy(self.rng.choice(others))
        else:
            holder[key] = self._other(holder[key])
        return box[0]

    def json(self, data):
        try:
            text = json.dumps(self.some(self.value, json.loads(data)))
        except (ValueError, RecursionError):
            return self.bytes(data)
        return re.sub(f'"{_MARK}([][9]*){_MARK}"', r"\1", text).encode()

    def document(self, data):
        return self.json(data) if self.rng.random() < 0.8 else self.some(self.bytes, data)

    def lines(self, data):
        rng, lines = self.rng, data.splitlines()
        at = rng.choice([0, rng.randrange(len(lines))])
        lines[at] = self.json(lines[at])
        if rng.random() < 0.1:  # It is then a task of its own, which is large enough to train on.
            lines += [lines[at]] * 4
        whole = b"\n".join(lines) + b"\n"
        match rng.randrange(12):
            case 0:
                return self.some(self.bytes, data)
            case 1:
                return self.some(self.bytes, gzip.compress(data, mtime=0))
            case 2:
                return gzip.compress(whole, mtime=0)
        return whole

    def zip(self, data, names=None):
        """With checksums that hold, mostly. `names` are the members that are worth changing."""
        rng = self.rng
        if rng.random() < 0.25:
            return self.some(self.bytes, data)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [[name, archive.read(name)] for name in archive.namelist()]
        member = rng.choice([each for each in members if not names or each[0] in names])
        match rng.randrange(10):
            case 0:
                members.remove(member)
            case 1:
                name = member[0]
                other = rng.choice([f"../{name}", f"{name}/x", name, "x" * 300, self.text(name)])
                members.append([other.encode(errors="replace").decode()[:999] or ".", member[1]])
            case _:
                change = {"npy": self.array, "npz": self.zip}.get(member[0][-3:], self.document)
                member[1] = change(member[1])
        result = io.BytesIO()
        with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(result, "w") as archive:
            for name, content in members:
                archive.writestr(zipfile.ZipInfo(name), content)
        return result.getvalue()

    def array(self, data):
        rng, array = self.rng, np.load(io.BytesIO(data))
        match rng.randrange(8):
            case 0:
                header = self.text(data[10:128].decode("latin-1")).encode(errors="replace")[:999]
                return data[:8] + len(header).to_bytes(2, "little") + header + data[128:]
            case 1 | 2:
                return self.some(self.bytes, data)
        dtype = rng.choice(["?", "i1", "i8", "f2", ">f4", "f8", "c8", "U3", "S3", "V4", "M8[s]"])
        number, at = rng.choice(FRACTIONS + WHOLES[:-2]), rng.randrange(array.size or 1)
        changes = [
            lambda: array.astype(dtype),
            lambda: np.zeros(array.shape, dtype),
            lambda: np.full_like(array, number),
            lambda: np.where(np.arange(array.size).reshape(array.shape) == at, number, array),
            lambda: array.ravel()[:at],
            lambda: array[..., None],
            lambda: array.T,
            lambda: array[::-1],
            lambda: np.array(number),
        ]
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            np.save(result := io.BytesIO(), rng.choice(changes)())
            return result.getvalue()
        return self.bytes(data)

    def _other(self, value):
        rng = self.rng
        if rng.random() < 0.2:
            depth = rng.choice([50, 500, 950, 100_000])
            raw = rng.choice(["[" * depth + "]" * depth, "9" * 5000])
            odd = [None, True, "", "x", [], {}, [[]], [None], f"{_MARK}{raw}{_MARK}"]
            return rng.choice([*odd, [value], rng.choice(WHOLES), rng.choice(FRACTIONS)])
        match value:
            case bool():
                return not value
            case int():
                return rng.choice([value + 1, value - 1, -value, 2 * value, *WHOLES])
            case float():
                return rng.choice(FRACTIONS)
            case str() if value[:1] in ("[", "{"):
                return self.json(value.encode(errors="replace")).decode(errors="replace")
            case str() if re.fullmatch(r"[A-Za-z0-9+/]{100,}=*", value) and len(value) % 4 == 0:
                raw = base64.b64decode(value)  # A module of MetaSchedule's: a length, and JSON.
                return base64.b64encode(raw[:8] + self.json(raw[8:])).decode()
            case str():
                return self.text(value)
            case list() if value:
                at, room = rng.randrange(len(value)), 500_000 // len(json.dumps(value))
                copies = min(rng.choice([1, 1, 60, 3000]), room)
                longer = value[:at] + [value[at]] * copies + value[at:]
                return rng.choice([longer, longer, value[:at], rng.sample(value, len(value))])
        return rng.choice([None, [], {}, 0])
