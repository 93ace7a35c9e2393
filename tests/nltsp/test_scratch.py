"""Temporary folders."""

import math
from pathlib import Path

import pytest

from nltsp.errors import InputError, TuningError
from nltsp.scratch import scratch_folder


def test_an_input_is_blamed_only_while_the_disk_has_room(monkeypatch):
    with pytest.raises(InputError, match="not a usable bundle"), scratch_folder():
        raise InputError("it is not a usable bundle")
    monkeypatch.setattr("nltsp.scratch._FULL_BYTES", math.inf)
    with pytest.raises(TuningError, match="the disk is full"), scratch_folder():
        raise InputError("it is not a usable bundle")


def test_a_scratch_folder_goes_once_its_run_has_gone(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    monkeypatch.setattr("nltsp.scratch._YOUNG_S", -1)
    with scratch_folder() as busy:
        (left := Path("nltsp-scratch-left", "worker")).mkdir(parents=True)
        (other := Path("nltsp-other")).mkdir()
        with scratch_folder():
            assert busy.exists() and other.exists() and not left.parent.exists()
    assert not busy.exists()
