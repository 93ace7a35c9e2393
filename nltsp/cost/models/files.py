"""Make a model by its name, and keep one in a file: plain arrays in numpy's `.npz` format."""

import functools
import importlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nltsp.codec import NewerFormatError, check_format
from nltsp.cost.models.model import CostModel, RandomModel
from nltsp.cost.priors.kinds import prior_of
from nltsp.errors import InputError, TuningError, naming_extras, unknown
from nltsp.files import reading_zip, replacing, user_path, zip_members
from nltsp.ir.target import Target

MODEL_FORMAT = 1
# Each kind is imported on first use, because torch and xgboost take seconds.
KINDS = {
    "nltsp": ("nltsp.cost.models.ours", "NltspModel"),
    "paper": ("nltsp.cost.models.paper", "PaperModel"),
    "xgboost": ("nltsp.cost.models.boosted", "BoostedModel"),
}
PRETRAINED = Path(__file__).with_name("pretrained")
_NAMES = ("pretrained", "untrained", "random")
_MAX_BYTES = 256 << 20
# No trained weight comes near this limit, and products of larger weights overflow.
_MAX_WEIGHT = 1e6

logger = logging.getLogger(__name__)

ModelName = str | os.PathLike[str] | None


def resolve(name: ModelName) -> str | Path:
    """The name of a built-in model, or the path of a file that exists."""
    text = _NAMES[0] if name is None else str(name)
    if text.lower() in _NAMES:
        return text.lower()
    if not (path := user_path(text)).is_file():
        raise InputError(f"{unknown('model', text, _NAMES)} Or give the path of a model file.")
    return path


def models_named(name: str | Path, seed: int) -> Callable[[Target], CostModel]:
    """A function that gives a target's model.

    A user's file is read now, so that faults show early.
    """
    if not 0 <= seed < 1 << 32:
        raise InputError(f"seed={seed} is impossible. Give a whole number from 0 up.")
    if name == "pretrained":
        load = functools.cache(functools.partial(_pretrained, seed=seed))
        return lambda target: load(prior_of(target.kind).pretrained)
    if isinstance(name, Path):
        model = load_model(name, seed)
    else:
        model = RandomModel(seed) if name == "random" else new_model("nltsp", seed)

    @functools.cache
    def warn(kind: str) -> None:
        learned = " and ".join(sorted(model.targets))
        logger.warning(
            "%s has learned from %s only, and may rank badly for %s.", name, learned, kind
        )

    def for_target(target: Target) -> CostModel:
        if model.targets and target.kind not in model.targets:
            warn(target.kind)
        return model

    return for_target


def _pretrained(name: str | None, seed: int) -> CostModel:
    """The shipped model of that name, or for None an untrained model, which starts as the prior."""
    return load_model(PRETRAINED / f"{name}.npz", seed) if name else new_model("nltsp", seed)


def open_model(name: str | Path, target: Target, seed: int) -> CostModel:
    return models_named(name, seed)(target)


def new_model(kind: str, seed: int) -> CostModel:
    module, name = KINDS[kind]
    try:
        with naming_extras():
            model: CostModel = getattr(importlib.import_module(module), name)(seed)
    except (ImportError, AttributeError, OSError) as error:
        library = {"nltsp": "threadpoolctl", "paper": "torch"}.get(kind, kind)
        raise TuningError(
            f"the cost model cannot start, because {library} is unusable: {error}. "
            f"Reinstall it with: pip install --force-reinstall {library}"
        ) from error
    return model


def save_model(model: CostModel, path: Path) -> None:
    state = model.state() | {"targets": np.array(sorted(model.targets), np.str_)}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, format=MODEL_FORMAT, kind=model.kind, **state)


def check_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` holds anything but a model. Only a model is overwritten."""
    if path.exists() and path.stat().st_size and not is_model(path):
        raise InputError(f"{path} exists, and is not a model. Move it, or name another file.")


def save_as_asked(model: CostModel, path: Path) -> None:
    """Save a model to a path that a user has named, with errors that a user can act on."""
    check_replaceable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_model(model, path)
    except OSError as error:
        raise TuningError(f"cannot write {path}: {error.strerror}. Name another file.") from error


def is_model(path: Path) -> bool:
    return {"format.npy", "kind.npy"} <= zip_members(path)


def _is_plain(array: NDArray[Any]) -> bool:
    if array.dtype.kind not in "biuf":
        return array.dtype.kind == "U"
    return bool(
        -_MAX_WEIGHT < float(array.min(initial=0)) <= float(array.max(initial=0)) < _MAX_WEIGHT
    )


def load_model(path: Path, seed: int) -> CostModel:
    try:
        with reading_zip(path, _MAX_BYTES), np.load(path, allow_pickle=False) as file:
            state = dict(file)
            check_format({"format": state.pop("format").item()}, "model", MODEL_FORMAT)
            if not all(map(_is_plain, state.values())):
                raise ValueError("some weights are not finite, or absurdly large")
            model = new_model(str(state.pop("kind")), seed)
            model.targets = {*map(str, state.pop("targets", ()))}
            model.restore(state)
    except NewerFormatError as error:
        raise InputError(f"{path} {error}. Upgrade nltsp.") from None
    except ValueError as error:
        raise InputError(
            f"{path} is not a usable model: {error}. "
            "Pass what nltsp.train wrote, the model.npz of a tuning run, or 'pretrained'."
        ) from error
    return model
