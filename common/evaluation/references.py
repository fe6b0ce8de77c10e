"""Files of reference statistics: the .npz of ADM, EDM and clean-fid, the .pkl of edm2, and our own .npz."""

import codecs
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import files
from common.errors import UserError, brief
from common.evaluation.metrics import Statistics

FORMAT_VERSION = 1  # of what --save_ref writes
_SUFFIXES = {"fid": "", "sfid": "_s", "fd_dinov2": "_dinov2"}  # of each distance's mu and sigma in an .npz


def read_statistics(name: str | None) -> Statistics | None:
    """The statistics in the file of that name, or None if it is anything else, such as a set of images."""
    path = Path(name or "").expanduser()
    if path.suffix.lower() not in (".npz", ".pkl") or not path.is_file():
        return None
    try:
        return _read_pickle(path) if path.suffix.lower() == ".pkl" else _read_npz(path)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {brief(error)}.") from None


def write_statistics(statistics: Statistics, output: files.Output, features: str, fingerprint: str) -> None:
    """Write an .npz that also says which network made it: `features` are its flags, for messages."""
    arrays: dict[str, Any] = {"feats": statistics.kept, "num_images": statistics.count}
    for figure, gaussian in {"fid": statistics, **statistics.others}.items():
        arrays[f"mu{_SUFFIXES[figure]}"] = gaussian.mean
        arrays[f"sigma{_SUFFIXES[figure]}"] = gaussian.covariance
    output.save_arrays(**arrays, features=features, fingerprint=fingerprint, format_version=FORMAT_VERSION)


def _number_type(code: str, *_: Any) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "fiu":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers and arrays of numbers. No function that the file names is imported."""

    BUILDERS = {
        "dtype": _number_type,
        "ndarray": None,  # it is only ever an argument of `_reconstruct`
        "_reconstruct": lambda *_: np.empty(0),
        "_frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(shape, order=order),
        "scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # this is how version 2 of pickle stores bytes
            return lambda text, _: codecs.encode(text, "latin1")
        if module.split(".")[0] != "numpy" or name not in self.BUILDERS:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which was not run")
        return self.BUILDERS[name]


def _gaussian(path: Path, mu: Any, sigma: Any) -> Statistics:
    mean = torch.from_numpy(np.array(mu, np.float64))
    covariance = torch.from_numpy(np.array(sigma, np.float64))
    if mean.ndim != 1 or covariance.shape != (len(mean),) * 2 or not (mean.sum() + covariance.sum()).isfinite():
        raise UserError(f"{path}: mu must be a finite vector, and sigma a square matrix of its length.")
    return Statistics(mean, covariance)


def _read_pickle(path: Path) -> Statistics:
    try:
        with open(path, "rb") as file:
            stored = _ArraysOnly(file).load()
        figures = [figure for figure in ("fid", "fd_dinov2") if figure in stored]
        gaussians = {figure: _gaussian(path, stored[figure]["mu"], stored[figure]["sigma"]) for figure in figures}
        statistics = gaussians.pop("fid" if "fid" in gaussians else "fd_dinov2")
        statistics.count = int(stored.get("num_images", 0)) or None
        statistics.others = gaussians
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
            if suffix and f"mu{suffix}" in arrays and f"sigma{suffix}" in arrays:
                statistics.others[figure] = _gaussian(path, arrays[f"mu{suffix}"], arrays[f"sigma{suffix}"])
        statistics.has_images = "arr_0" in arrays
        statistics.layout = "adm" if "arr_0" in arrays or "mu_s" in arrays else ""
        if "fingerprint" in arrays and "format_version" in arrays:
            files.check_version(int(arrays["format_version"]), FORMAT_VERSION, path)
            statistics.made_by = str(arrays["features"]), str(arrays["fingerprint"])
            statistics.count = int(arrays["num_images"])
            statistics.kept = torch.from_numpy(arrays["feats"])
    return statistics
