"""For Ascend, the vendor's compiler says what fits, and our estimate ranks the rest."""

import torch
import triton
import triton.language as tl

import tuner.triton
from measure.ascend import tools
from tuner.triton import judges

SIZE = 1 << 24


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def ranked(*blocks, **options):
    configs = [triton.Config({"BLOCK": block, **options}) for block in blocks]
    arrays = [torch.empty(SIZE, device="meta")] * 3
    found = tuner.triton.rank(
        add, configs, lambda m: (triton.cdiv(SIZE, m["BLOCK"]),), *arrays, SIZE, target="ascend"
    )
    return [config.kwargs["BLOCK"] for config in found]


def test_overflows_are_dropped_and_large_blocks_come_first():
    # Two blocks of 128 KiB overflow, though one would fit. A block need not be a power of two.
    assert ranked(128, 32768, 6000, 65536, 1024) == [6000, 1024, 128]


def test_if_none_fits_one_line_says_why(caplog):
    assert ranked(32768) == []
    assert "ub overflow: needs 256 KiB of 192 KiB" in caplog.text


def test_without_the_vendors_tools_only_sure_overflows_are_dropped(monkeypatch, caplog):
    def lacking():
        raise tools.ToolsUnavailableError("They are not installed.")

    monkeypatch.setattr(tools, "find", lacking)
    judges.vendor_verdicts.cache_clear()
    assert set(ranked(1024, 32768, 65536)) == {1024, 32768}
    assert "Only the plainest overflows are dropped" in caplog.text
