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
_UNREAD_IMAGES = tuple(f".{kind}" for kinds in list(_REMEDIES)[:3] for kind in kinds.split())  # the first three rows
_CIFAR = re.compile(r"(data_batch_\d|test_batch)(\.bin)?|train|test")

# The words in users' own names of folders and files.
_MASK = r"(?:masks?|labels?|annotations?|seg(?:mentations?)?(?:class|object)?|gt|ground_?truths?|trimaps?|depths?)"
_MASK_FOLDER = re.compile(rf"(?<![a-z]){_MASK}(?![a-z])")
_IMAGE = r"(?:(?:jpeg|png)?images?|imgs?|photos?|pictures?|rgb|inputs?|frames?)"
_IMAGE_FOLDER = re.compile(rf"(?<![a-z]){_IMAGE}(?![a-z])")
_MASK_FILE = re.compile(rf"[_.-](?:{_MASK}|masklabel|condlabel|cp_masks)$", re.IGNORECASE)  # OneTrainer's, Cellpose's
_IMAGE_FILE = re.compile(rf"[_.-]{_IMAGE}$", re.IGNORECASE)

MASKS = "they look like masks of the other images. To train on them, name them as --data or --condition_data"
OUTPUTS = "they are grids, plots or animations that our commands wrote. `common.sample --out FOLDER/` writes data"


class Tree:
    """The place where a set's files are: the folder `root`, or the zip of that name."""

    def __init__(self, root: Path, zipped: bool = False) -> None:
        self.root = root
        self.zipped = zipped
        self._may_hold_outputs = False  # true if `outputs_among` left some files unopened

    def source(self, name: str) -> str | bytes:
        """Return a file's path, or its contents if it is in a zip."""
        if self._may_hold_outputs and self._is_output(name):
            raise Unreadable(f"{self.root}/{name}", OUTPUTS)
        return self.read(name) if self.zipped else f"{self.root}/{name}"

    def outputs_among(self, images: list[str]) -> list[str]:
        """Return the images that our own commands wrote, such as grids of samples.

        Of a large set, only the files of its smallest folders are opened now, since those could change its classes or
        splits. `source` refuses any other output when it is read.
        """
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
        """List the zip's files, without hidden ones and those of our runs."""
        try:
            names = self._archive().namelist()
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(f"{self.root} is truncated or is no zip ({brief(error)}). Fetch it again.") from None
        folders = [name.removesuffix("config.json") for name in names if name.endswith("/config.json")]
        runs = tuple(folder for folder in folders if files.is_stored(cast(Path, zipfile.Path(self._archive(), folder))))
        names = [name for name in names if not name.startswith(runs)]
        return sorted({name for name in names if all(map(_is_visible, name.split("/")))})

    def _archive(self) -> zipfile.ZipFile:
        return _opened(self.root, os.getpid(), self.root.stat().st_mtime_ns)  # a worker needs a position of its own


def _is_visible(name: str) -> bool:
    return name[:1] not in ("", ".") and name not in _CLUTTER


@functools.lru_cache(maxsize=4)
def _opened(path: Path, *_: int) -> zipfile.ZipFile:
    """Open a zip once. The other arguments are only keys of the cache."""
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS and Linux omit the flag that says so
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(path)
    for member in archive.infolist():
        member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
    archive.NameToInfo = {member.filename: member for member in archive.infolist()}
    return archive


def list_files(name: str, flag: str) -> tuple[Tree, list[str]]:
    """List the files that a path or a pattern names, as sorted paths within one tree."""
    if Path(name).is_dir():
        _refuse_run(Path(name), flag)
        root = Path(name)
        names = walk(root)
    elif Path(name).is_file():
        root = Path(name).parent
        names = [Path(name).name]
    else:
        root, names = _matches(name, flag)
    if len(names) == 1 and names[0].lower().endswith(".zip"):
        tree = Tree(root / names[0], zipped=True)
        return tree, tree.members()
    return Tree(root), names


def _refuse_run(folder: Path, flag: str) -> None:
    """Refuse a run's folder as data, and an --output_dir that would hide some of the data."""
    folder = folder.resolve()
    run = backend.job.run.path.resolve() if backend.job.run.path else None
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
    """Return the folder that a pattern's matches share, and their paths within it."""
    if not files.is_pattern(name) or name.startswith("pipe:"):
        raise UserError(f"{flag} {name} does not exist. Give a path, a URL of shards, or a Hub id such as owner/name.")
    paths = []
    for pattern in expand_braces(name):
        matches = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise UserError(f"{flag} {name}: nothing matches {pattern}.")
        paths += matches
    start = Path(os.path.abspath(re.split(r"[*?\[{]", name)[0] + "x")).parent  # the folder that was typed
    _refuse_run(start, flag)

    @functools.cache
    def is_in_run(folder: Path) -> bool:
        return start in folder.parents and (files.is_stored(folder) or is_in_run(folder.parent))

    paths = [path for path in paths if not is_in_run(Path(os.path.abspath(path)).parent)]
    if not paths:
        raise UserError(f"{flag} {name} matches only a run's own files, which are no data.")
    root = Path(os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths]))
    return root, [os.path.relpath(path, root) for path in paths]


def walk(root: Path) -> list[str]:
    """List the files below `root`, sorted, without hidden ones and our runs'. A linked folder is entered once."""
    return files.retried(_walk, root, root)


def _walk(root: Path) -> list[str]:
    paths = []
    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=_raise_faults, followlinks=True):
        info = os.stat(folder)
        is_run = "config.json" in names and folder != str(root) and files.is_stored(Path(folder))
        if is_run or (info.st_dev, info.st_ino) in seen:
            subfolders.clear()
            continue
        seen.add((info.st_dev, info.st_ino))
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        prefix = "" if folder == str(root) else os.path.relpath(folder, root) + "/"
        paths += [prefix + name for name in names if name[0] != "."]
    return sorted(paths)


def _raise_faults(error: OSError) -> None:
    if not isinstance(error, PermissionError | FileNotFoundError):  # os.walk would leave the folder out in silence
        raise error


def top_folders(names: list[str]) -> set[str]:
    """Return the first folder of each path. A file at the top gives ''."""
    return {name.partition("/")[0] if "/" in name else "" for name in names}


def unwrap(root: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Step into the one folder that holds everything, as an unpacked archive often has."""
    while len(tops := top_folders(names)) == 1 and "" not in tops:
        root = root / tops.pop()
        names = [name.partition("/")[2] for name in names]
    return root, names


# ---------------------------------------------------------------------------------------------- files that are not read


def why_unread(name: str) -> str | None:
    """Say why a file that looks like data is not read, and what to do. Any other file gives None."""
    stem, extension = posixpath.splitext(name.lower())
    if _CIFAR.fullmatch(posixpath.basename(name)):
        return "they are CIFAR's own batches, which are not read. Use --data uoft-cs/cifar10, or save them as an .npz"
    return _REASONS.get(posixpath.splitext(stem)[1] + extension) or _REASONS.get(extension)


def by_reason(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the files that look like data by the reason why they are not read."""
    groups = defaultdict(list)
    for name in names:
        if reason := why_unread(name):
            groups[reason].append(name)
    return groups


def lost_images(others: Iterable[str], images: Iterable[str]) -> list[str]:
    """Return those of `others` that are images in an unread format, and have no readable twin of the same name."""
    unread = [name for name in others if name.lower().endswith(_UNREAD_IMAGES)]
    stems = {posixpath.splitext(name)[0] for name in images} if unread else set()
    return [name for name in unread if posixpath.splitext(name)[0] not in stems]


def masks_among(images: list[str]) -> set[str]:
    """Return the images that look like masks of the others."""
    # A folder such as masks/ beside one such as images/.
    subfolders = defaultdict(set)
    for folder in {name.rpartition("/")[0] for name in images}:
        parts = folder.split("/")
        for depth, part in enumerate(parts):
            subfolders["".join(f"{above}/" for above in parts[:depth])].add(part)
    prefixes = []
    for parent, names in subfolders.items():
        mask_folders = {name for name in names if _MASK_FOLDER.search(name.lower())}
        if mask_folders and any(_IMAGE_FOLDER.search(name.lower()) for name in names - mask_folders):
            prefixes += [f"{parent}{name}/" for name in mask_folders]
    masks = {name for name in images if name.startswith(tuple(prefixes))} if prefixes else set()

    # x_mask.png beside x.png or x_img.png. Only a stem that ends in a letter can have such a suffix.
    stems = {name: stem for name in images if (stem := name.rpartition(".")[0])[-1:].isalpha()}
    originals = {name: stem[: suffix.start()] for name, stem in stems.items() if (suffix := _MASK_FILE.search(stem))}
    if originals:
        present = {name.rpartition(".")[0] for name in images} | {_IMAGE_FILE.sub("", stem) for stem in stems.values()}
        masks |= {name for name, original in originals.items() if original in present}
    return masks


def has_mark(source: str | bytes) -> bool:
    """Whether the image at that path, or with those contents, has the mark of a `files.Output`."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb", buffering=0) as file:
        metadata = file.read(1024)
        if metadata.startswith(b"RIFF") and len(metadata) == 1024:  # a WebP's is at its end
            file.seek(-1024, io.SEEK_END)
            metadata = file.read()
    return files.outputs.MARK.encode() in metadata
