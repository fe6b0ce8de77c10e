"""Files that look like data, and are not read: each is counted, with what to do about it."""

import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from common.files import outputs

_REMEDIES = {
    "heic heif jxl jp2 psd svg tga exr hdr": "cannot be decoded. Convert them to PNG, as ImageMagick's mogrify does",
    "cr2 cr3 nef arw dng raf orf rw2": "are raw photographs. Develop them to PNG or TIFF",
    "dcm nii nii.gz mha nrrd fits": "are scans. Save their slices as 16-bit PNG, or as one .npy",
    "mp4 mov avi mkv webm": "are videos. Save their frames as PNG, as ffmpeg does",
    "pkl pickle pt pth": "are pickles, which can run code. If you trust them, load them and save an .npz",
    "h5 hdf5 mat mrd tfrecord mdb": "are read only as fastMRI's k-space. Save their pictures as an .npz of uint8",
    "npy npz": "are read only when --data names one. Stack them into one, of all the samples. Latents "
    "made elsewhere are not read: give their pictures and --vae, which encodes them once and caches them",
    "zip": "are read only when --data names one. Name it, or unpack them",
    "rar 7z tar.xz tar.bz2 tar.zst": "are archives. Unpack them",
}
_REASONS = {
    f".{kind}": f"{kind.upper()} files {remedy}" for kinds, remedy in _REMEDIES.items() for kind in kinds.split()
}
_PICTURES = tuple(f".{kind}" for kinds in list(_REMEDIES)[:3] for kind in kinds.split())  # the first three rows
_CIFAR = re.compile(r"(data_batch_\d|test_batch)(\.bin)?|train|test")
_MASK = r"(?:masks?|labels?|annotations?|seg(?:mentations?)?(?:class|object)?|gt|ground_?truths?|trimaps?|depths?)"
_MASK_FOLDER = re.compile(rf"(?<![a-z]){_MASK}(?![a-z])")
_IMAGE = r"(?:(?:jpeg|png)?images?|imgs?|photos?|pictures?|rgb|inputs?|frames?)"
_IMAGE_FOLDER = re.compile(rf"(?<![a-z]){_IMAGE}(?![a-z])")
_MASK_FILE = re.compile(rf"[_.-](?:{_MASK}|masklabel|condlabel|cp_masks)$", re.IGNORECASE)  # OneTrainer's, Cellpose's
_IMAGE_FILE = re.compile(rf"[_.-]{_IMAGE}$", re.IGNORECASE)
MASKS = "they look like masks of the other pictures. To train on them, name them as --data or --condition_data"
OUTPUTS = "they are grids, plots or animations that our commands wrote. `common.sample --out FOLDER/` writes data"


def has_mark(source: str | bytes) -> bool:
    """Whether the image at that path, or with those contents, has the mark of a `files.Output`."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb", buffering=0) as file:
        metadata = file.read(1024)
        if metadata.startswith(b"RIFF") and len(metadata) == 1024:  # a WebP's is at its end
            file.seek(-1024, io.SEEK_END)
            metadata = file.read()
    return outputs.MARK.encode() in metadata


def why(name: str) -> str | None:
    stem, extension = posixpath.splitext(name.lower())
    if _CIFAR.fullmatch(posixpath.basename(name)):
        return "they are CIFAR's own batches, which are not read. Use --data uoft-cs/cifar10, or save them as an .npz"
    return _REASONS.get(posixpath.splitext(stem)[1] + extension) or _REASONS.get(extension)


def lost_pictures(others: Iterable[str], pictures: Iterable[str]) -> list[str]:
    """Those of `others` that are pictures of a kind that is not read, and have no readable twin of the same name."""
    unread = [name for name in others if name.lower().endswith(_PICTURES)]
    stems = {posixpath.splitext(name)[0] for name in pictures} if unread else set()
    return [name for name in unread if posixpath.splitext(name)[0] not in stems]


def by_reason(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        if reason := why(name):
            found[reason].append(name)
    return found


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
