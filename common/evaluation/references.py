"""The field's evaluators, and their files of reference statistics: ADM's, EDM's, edm2's, clean-fid's and our own."""

import codecs
import pickle
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import files
from common.errors import UserError, brief
from common.evaluation.metrics import Statistics

# JOINED All that a published score depends on, for each of the field's evaluators.


@dataclass(frozen=True)
class Protocol:
    """Each takes `SAMPLES` samples, of classes drawn uniformly at random, against the whole training set."""

    name: str | None = None
    features: str = "inception"
    figures: tuple[str, ...] = ("kid", "precision", "inception_score")  # beside the FID. Recall goes with precision
    second: str = ""  # the figure that is a Fréchet distance in other features
    split: int | None = None  # samples in each of the Inception Score's shuffled splits


SAMPLES = 50_000
PROTOCOLS = {
    None: Protocol(),  # ours, which leaves the count and the classes free
    "adm": Protocol("adm", "inception-tf", ("precision", "inception_score"), "sfid", split=5000),
    "edm": Protocol("edm", "inception-tf", (), "fd_dinov2"),
    "clean": Protocol("clean", "inception", ("kid",)),
}


# JOINED Files of reference statistics: ADM's, EDM's and clean-fid's .npz, edm2's .pkl, and our own.

FORMAT_VERSION = 1  # of what --save_ref writes
_SUFFIXES = {"sfid": "_s", "fd_dinov2": "_dinov2"}  # of the other features' mu and sigma in an .npz
_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def _number_type(code: str, *_: Any) -> np.dtype:
    if (kind := np.dtype(code, copy=True)).kind not in "fiu":
        raise pickle.UnpicklingError(f"it holds an array of {kind}")
    return kind


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers and arrays of numbers. No function that the file names is imported."""

    BUILDERS = {
        "dtype": _number_type,
        "ndarray": None,  # it is only ever an argument of the next
        "_reconstruct": lambda *_: np.empty(0),
        "_frombuffer": lambda data, kind, shape, order: np.frombuffer(data, kind).reshape(shape, order=order),
        "scalar": lambda kind, data: np.frombuffer(data, kind)[0],
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: codecs.encode(text, "latin1")
        if module.split(".")[0] != "numpy" or name not in self.BUILDERS:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which was not run")
        return self.BUILDERS[name]


def _gaussian(path: Path, mu: Any, sigma: Any) -> Statistics:
    mean, covariance = (torch.from_numpy(np.array(each, np.float64)) for each in (mu, sigma))
    if mean.ndim != 1 or covariance.shape != (len(mean),) * 2 or not (mean.sum() + covariance.sum()).isfinite():
        raise UserError(f"{path}: mu must be a finite vector, and sigma a square matrix of its length.")
    return Statistics(mean, covariance)


def _read_pickle(path: Path) -> Statistics:
    try:
        with open(path, "rb") as file:
            held = _ArraysOnly(file).load()
        found = {
            key: _gaussian(path, held[key]["mu"], held[key]["sigma"]) for key in ("fid", "fd_dinov2") if key in held
        }
        statistics = found.pop("fid") if "fid" in found else found.pop("fd_dinov2")
        statistics.count, statistics.others = int(held.get("num_images", 0)) or None, found
        statistics.layout = "edm"
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} is not a reference of edm2's ({brief(error)}). "
            "That is a dict of fid or fd_dinov2, each with the NumPy arrays mu and sigma, and nothing else is read."
        ) from None
    return statistics


def _read_npz(path: Path) -> Statistics | None:
    with np.load(path, allow_pickle=False) as arrays:
        if "mu" not in arrays or "sigma" not in arrays:
            return None
        statistics = _gaussian(path, arrays["mu"], arrays["sigma"])
        for figure, suffix in _SUFFIXES.items():
            if f"mu{suffix}" in arrays and f"sigma{suffix}" in arrays:
                statistics.others[figure] = _gaussian(path, arrays[f"mu{suffix}"], arrays[f"sigma{suffix}"])
        statistics.has_images = "arr_0" in arrays
        statistics.layout = "adm" if "arr_0" in arrays or "mu_s" in arrays else ""
        if "fingerprint" in arrays and "format_version" in arrays:
            files.check_version(int(arrays["format_version"]), FORMAT_VERSION, path)
            statistics.made_by = str(arrays["features"]), str(arrays["fingerprint"])
            statistics.count, statistics.kept = int(arrays["num_images"]), torch.from_numpy(arrays["feats"])
    return statistics


def read_statistics(name: str) -> Statistics | None:
    """What such a file holds, or None if `name` is something else."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in (".npz", ".pkl") or not path.is_file():
        return None
    try:
        return _read_pickle(path) if path.suffix.lower() == ".pkl" else _read_npz(path)
    except _UNREADABLE as error:
        raise UserError(f"{path} cannot be read: {brief(error)}.") from None


def write_statistics(statistics: Statistics, output: files.Output, features: str, fingerprint: str) -> None:
    arrays: dict[str, Any] = {"feats": statistics.kept, "num_images": statistics.count}
    for figure, each in {"": statistics, **statistics.others}.items():
        arrays |= {f"mu{_SUFFIXES.get(figure, '')}": each.mean, f"sigma{_SUFFIXES.get(figure, '')}": each.covariance}
    arrays |= {"features": features, "fingerprint": fingerprint, "format_version": FORMAT_VERSION}
    output.save_arrays(**arrays)
