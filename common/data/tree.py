"""Listing the files in a folder, a zip or a pattern.

Some files look like data and are not read. Each of those is counted, with advice on what to do about it.
"""

import functools
import glob
import io
import os
import posixpath
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from common import backend, files
from common.data.base import Unreadable
from common.data.images import ALL, SOME
from common.errors import UserError, brief, require

_CLUTTER = ("__MACOSX", "@eaDir", "__pycache__")
_REMEDIES = {
    "heic heif jxl jp2 psd svg tga exr hdr": "cannot be decoded. Convert them to PNG, as ImageMagick's mogrify does",
    "cr2 cr3 nef arw dng raf orf rw2": "are raw photographs. Develop them to PNG or TIFF",
    "dcm nii nii.gz mha nrrd fits": "are scans. Save their slices as 16-bit PNG, or as one .npy",
    "mp4 mov avi mkv webm": "are videos. Save their frames as PNG, as ffmpeg does",
    "pkl pickle pt pth": "are pickles, which can run code. If you trust them, load them and save an .npz",
    "h5 hdf5 mat mrd tfrecord mdb": "are read only as fastMRI's k-space. Save their images as an .npz of uint8",
    "npy npz": "are read only when --data names one. Stack them into one, of all the samples. Latents "
    "made elsewhere are not read: give their images and --vae, which encodes them once and caches them",
    "zip": "are read only when --data names one. Name it, or unpack them",
    "rar 7z tar.xz tar.bz2 tar.zst": "are archives. Unpack them",
}
_REASONS = {
    f".{kind}": f"{kind.upper()} files {remedy}" for kinds, remedy in _REMEDIES.items() for kind in kinds.split()
}
_IMAGES = tuple(f".{kind}" for kinds in list(_REMEDIES)[:3] for kind in kinds.split())  # the first three rows
_CIFAR = re.compile(r"(data_batch_\d|test_batch)(\.bin)?|train|test")
_MASK = r"(?:masks?|labels?|annotations?|seg(?:mentations?)?(?:class|object)?|gt|ground_?truths?|trimaps?|depths?)"
_MASK_FOLDER = re.compile(rf"(?<![a-z]){_MASK}(?![a-z])")
_IMAGE = r"(?:(?:jpeg|png)?images?|imgs?|photos?|pictures?|rgb|inputs?|frames?)"
_IMAGE_FOLDER = re.compile(rf"(?<![a-z]){_IMAGE}(?![a-z])")
_MASK_FILE = re.compile(rf"[_.-](?:{_MASK}|masklabel|condlabel|cp_masks)$", re.IGNORECASE)  # OneTrainer's, Cellpose's
_IMAGE_FILE = re.compile(rf"[_.-]{_IMAGE}$", re.IGNORECASE)
MASKS = "they look like masks of the other images. To train on them, name them as --data or --condition_data"
OUTPUTS = "they are grids, plots or animations that our commands wrote. `common.sample --out FOLDER/` writes data"


class Tree:
    """Where files are: in the folder `root`, or in the zip of that name."""

    def __init__(self, root: Path, zipped: bool = False) -> None:
        self.root, self.zipped = root, zipped
        self._may_hold_outputs = False  # that `outputs_among` has not found

    def source(self, name: str) -> str | bytes:
        """A file's path, or if it has none, its contents."""
        if self._may_hold_outputs and self._is_output(name):
            raise Unreadable(f"{self.root}/{name}", OUTPUTS)
        return self.read(name) if self.zipped else f"{self.root}/{name}"

    def outputs_among(self, images: list[str]) -> list[str]:
        """Those that our commands wrote. Of a large set, only the files of its smallest folders are opened now, since
        those could change its classes or splits. `source` refuses any other."""
        names = [name for name in images if name.lower().endswith(files.outputs.IMAGES)]
        self._may_hold_outputs = len(names) > ALL
        if self._may_hold_outputs:
            sizes = Counter(name.rpartition("/")[0] for name in names)
            names = sorted(names, key=lambda name: sizes[name.rpartition("/")[0]])[:SOME]
        return list(filter(self._is_output, names))

    def _is_output(self, name: str) -> bool:
        path = f"{self.root}/{name}"
        try:
            return files.retried(has_mark, path, self.read(name) if self.zipped else path)
        except (OSError, Unreadable):  # the decoder reports a file that cannot be read
            return False

    def read(self, name: str) -> bytes:
        if not self.zipped:
            return files.read_bytes(self.root / name)
        try:
            return files.retried(self._archive().read, self.root, name)
        except (RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise Unreadable(f"{self.root}/{name}", brief(error)) from None

    def members(self) -> list[str]:
        try:
            names = self._archive().namelist()
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(f"{self.root} is truncated or is no zip ({brief(error)}). Fetch it again.") from None
        folders = [name.removesuffix("config.json") for name in names if name.endswith("/config.json")]
        runs = tuple(each for each in folders if files.is_stored(cast(Path, zipfile.Path(self._archive(), each))))
        names = [name for name in names if not name.startswith(runs)]
        return sorted(
            {n for n in names if all(part[:1] not in ("", ".") and part not in _CLUTTER for part in n.split("/"))}
        )

    def _archive(self) -> zipfile.ZipFile:
        return _opened(self.root, os.getpid(), self.root.stat().st_mtime_ns)  # a worker needs a position of its own


@functools.lru_cache(maxsize=4)
def _opened(path: Path, *_: int) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS and Linux omit the flag that says so
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(path)
    for member in archive.infolist():
        member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
    archive.NameToInfo = {member.filename: member for member in archive.infolist()}
    return archive


def list_files(name: str, flag: str) -> tuple[Tree, list[str]]:
    """What a path or a pattern names, as sorted paths within one tree."""
    if Path(name).is_dir():
        _refuse_run(Path(name), flag)
        root, names = Path(name), walk(Path(name))
    elif Path(name).is_file():
        root, names = Path(name).parent, [Path(name).name]
    else:
        root, names = _matches(name, flag)
    if len(names) == 1 and names[0].lower().endswith(".zip"):
        return (tree := Tree(root / names[0], zipped=True)), tree.members()
    return Tree(root), names


def _refuse_run(folder: Path, flag: str) -> None:
    """A run's previews and plots are no data, and what it will write must not hide any."""
    folder, run = folder.resolve(), backend.job.run.path and backend.job.run.path.resolve()
    if files.is_stored(folder) or (folder.name in ("samples", "checkpoints") and files.is_stored(folder.parent)):
        raise UserError(f"{flag} {folder} holds a run's own files, which are no data. Name a folder of images.")
    if run and run.is_relative_to(folder) and not files.is_stored(run) and (run == folder or walk(run)):
        raise UserError(f"--output_dir {run} holds files of {flag}, and a run's folder is never data. Choose another.")


def expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    try:
        return list(require("braceexpand", "A brace pattern", "webdataset").braceexpand(pattern, escape=False))
    except ValueError as error:
        raise UserError(f"The pattern {pattern} cannot be read: {error}.") from None


def _matches(name: str, flag: str) -> tuple[Path, list[str]]:
    if not files.is_pattern(name) or name.startswith("pipe:"):
        raise UserError(f"{flag} {name} does not exist. Give a path, a URL of shards, or a Hub id such as owner/name.")
    found = []
    for pattern in expand_braces(name):
        if not (matches := [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))):
            raise UserError(f"{flag} {name}: nothing matches {pattern}.")
        found += matches
    start = Path(os.path.abspath(re.split(r"[*?\[{]", name)[0] + "x")).parent  # the folder that was typed
    _refuse_run(start, flag)

    @functools.cache
    def is_in_run(folder: Path) -> bool:
        return start in folder.parents and (files.is_stored(folder) or is_in_run(folder.parent))

    if not (found := [match for match in found if not is_in_run(Path(os.path.abspath(match)).parent)]):
        raise UserError(f"{flag} {name} matches only a run's own files, which are no data.")
    root = Path(os.path.commonpath([os.path.dirname(os.path.abspath(match)) for match in found]))
    return root, [os.path.relpath(match, root) for match in found]


def walk(root: Path) -> list[str]:
    """Every file below `root` that is neither hidden nor a run's, as sorted paths. A linked folder is entered once."""
    return files.retried(_walk, root, root)


def _walk(root: Path) -> list[str]:
    found, seen = [], set()
    for folder, subfolders, names in os.walk(root, onerror=_raise_faults, followlinks=True):
        info = os.stat(folder)
        is_run = "config.json" in names and folder != str(root) and files.is_stored(Path(folder))
        if is_run or (info.st_dev, info.st_ino) in seen:
            subfolders.clear()
            continue
        seen.add((info.st_dev, info.st_ino))
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and name not in _CLUTTER)
        prefix = "" if folder == str(root) else os.path.relpath(folder, root) + "/"
        found += [prefix + name for name in names if name[0] != "."]
    return sorted(found)


def _raise_faults(error: OSError) -> None:
    if not isinstance(error, PermissionError | FileNotFoundError):  # os.walk would leave the folder out in silence
        raise error


def top_folders(names: list[str]) -> set[str]:
    """The first part of each path; '' for a file at the top."""
    return {name.partition("/")[0] if "/" in name else "" for name in names}


def unwrap(root: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Step into a lone folder, as archives leave."""
    while len(tops := top_folders(names)) == 1 and "" not in tops:
        root, names = root / tops.pop(), [name.partition("/")[2] for name in names]
    return root, names


# ---------------------------------------------------------------------------------------------- files that are not read


def why_unread(name: str) -> str | None:
    stem, extension = posixpath.splitext(name.lower())
    if _CIFAR.fullmatch(posixpath.basename(name)):
        return "they are CIFAR's own batches, which are not read. Use --data uoft-cs/cifar10, or save them as an .npz"
    return _REASONS.get(posixpath.splitext(stem)[1] + extension) or _REASONS.get(extension)


def by_reason(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        if reason := why_unread(name):
            found[reason].append(name)
    return found


def lost_images(others: Iterable[str], pictures: Iterable[str]) -> list[str]:
    """Those of `others` that are images of a kind that is not read, and have no readable twin of the same name."""
    unread = [name for name in others if name.lower().endswith(_IMAGES)]
    stems = {posixpath.splitext(name)[0] for name in pictures} if unread else set()
    return [name for name in unread if posixpath.splitext(name)[0] not in stems]


def masks_among(pictures: list[str]) -> set[str]:
    """Those in a folder such as masks/ beside one such as images/, and x_mask.png beside x.png or x_img.png."""
    folders, siblings = {name.rpartition("/")[0] for name in pictures}, defaultdict(set)
    for parts in (folder.split("/") for folder in folders):
        for depth, part in enumerate(parts):
            siblings["".join(f"{each}/" for each in parts[:depth])].add(part)
    prefixes = []
    for parent, names in siblings.items():
        masks = {name for name in names if _MASK_FOLDER.search(name.lower())}
        if masks and any(_IMAGE_FOLDER.search(name.lower()) for name in names - masks):
            prefixes += [f"{parent}{name}/" for name in masks]
    found = {name for name in pictures if name.startswith(tuple(prefixes))} if prefixes else set()
    worded = {name: stem for name in pictures if (stem := name.rpartition(".")[0])[-1:].isalpha()}
    if suffixed := {name: stem[: end.start()] for name, stem in worded.items() if (end := _MASK_FILE.search(stem))}:
        stems = {name.rpartition(".")[0] for name in pictures} | {_IMAGE_FILE.sub("", stem) for stem in worded.values()}
        found |= {name for name, stem in suffixed.items() if stem in stems}
    return found


def has_mark(source: str | bytes) -> bool:
    """Whether the image at that path, or with those contents, has the mark of a `files.Output`."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb", buffering=0) as file:
        metadata = file.read(1024)
        if metadata.startswith(b"RIFF") and len(metadata) == 1024:  # a WebP's is at its end
            file.seek(-1024, io.SEEK_END)
            metadata = file.read()
    return files.outputs.MARK.encode() in metadata
