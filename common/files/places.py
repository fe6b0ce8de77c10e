"""From what the user typed to a path: outputs, cache folders, and models on disk or on the Hub."""

import atexit
import contextlib
import functools
import os
import re
import shlex
import tempfile
from pathlib import Path

from common.errors import UserError, brief, notice, notice_once
from common.files.disk import can_write, read_json, remove

# The files to fetch from the Hub. A pipeline's autoencoder is a small part of it.
_MODEL = ["*.json", "*.safetensors", "*.py", "*.txt", "*.model", "README.md"]
_AUTOENCODER = ["*.json", "*.py", "vae/*.safetensors", "diffusion_*.safetensors", "ema.safetensors"]

hub_ids: set[str] = set()  # the names that this process, or a checkpoint that it has read, opened from the Hub
hub_commits: dict[str, str] = {}  # the commit that each model's name stands for, once fetched or taken from a run


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cache, which holds only what can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "generative-scripts"
    return Path(os.environ.get("GENERATIVE_SCRIPTS_CACHE") or default).expanduser() / kind


@functools.cache
def cache_or_scratch(folder: Path) -> Path:
    """A cache folder, or if that cannot be written, one that lasts as long as this process."""
    if can_write(folder):
        return folder
    notice(f"warning: {folder} cannot be written, so nothing is cached there.")
    scratch = Path(tempfile.mkdtemp())
    atexit.register(remove, scratch)
    return scratch


def output_path(typed: str, flag: str) -> str:
    """A path that will be written to, with `~` expanded, since a shell leaves a quoted one alone."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", typed):
        raise UserError(
            f"{flag} {typed} is a URL, and only local paths are written to. "
            "Mount the bucket, as gcsfuse does, and give the mount's path."
        )
    expanded = os.path.expanduser(typed)
    if expanded != typed and os.path.exists(typed) and not os.path.exists(expanded):
        raise UserError(f"{flag} {typed} could be ./{typed}, which exists, or {expanded}. Type the one that you mean.")
    return expanded


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+]*://", name))


def is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?\[]|\{.*\}", name))


def is_hub_id(name: str) -> bool:
    """Whether to look for a name on the Hub. Once it has been opened, ask `hub_ids`."""
    owner = name.split("/")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and owner != "runs" and not os.path.exists(owner)


def is_stored(folder: Path) -> bool:
    """Whether a folder is one of our runs or checkpoints."""
    try:
        keys = read_json(folder / "config.json").keys() if (folder / "config.json").is_file() else set()
    except UserError:
        return False
    return keys >= {"num_processes", "stop_at", "keep_every"} or keys >= {"format_version", "script", "space"}


def fetch(source: str, flag: str, commit: str | None = None) -> Path:
    """The folder that a path or a Hub id stands for. One from the Hub is named for its commit."""
    path = Path(source).expanduser()
    if not source or not path.exists():
        if not is_hub_id(source):
            raise UserError(f"{flag} {source} does not exist. Give a run folder, a checkpoint or a Hub id.")
        path = _download(source, flag, commit or hub_commits.get(source))
        hub_ids.add(source)
        if flag != "SOURCE":  # a notebook that loads a model again wants the newest
            hub_commits[source] = path.name
    if path.is_file() and path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin"):
        command = shlex.join(["python", "-m", "common.convert", source, str(path.with_suffix(""))])
        raise UserError(f"{flag} {source} is another project's file. Convert it first: {command}")
    if not path.is_dir():
        raise UserError(f"{flag} {source} is a file. Give the folder of a run, a checkpoint or a diffusers model.")
    return path


def _download(repository: str, flag: str, commit: str | None) -> Path:
    """Fetch that commit of a Hub repository, or its newest if the commit is gone, and explain any failure."""
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        with contextlib.suppress(RevisionNotFoundError):
            return _snapshot(repository, flag, commit)
        notice_once(f"warning: {repository} no longer has the commit {commit}, so its newest is taken.")
        return _snapshot(repository, flag, None)
    except GatedRepoError:
        raise UserError(
            f"{flag} {repository} is gated. Ask for access on its page on the Hub, and log in with: hf auth login"
        ) from None
    except Exception as error:  # the Hub's client raises many unrelated types
        raise UserError(
            f"{flag} {repository} is not a folder here, and could not be fetched from the Hub ({brief(error)}). "
            "Check the name; offline, give a local folder. If it is private, log in with: hf auth login"
        ) from None


def _snapshot(repository: str, flag: str, commit: str | None) -> Path:
    """Download only the files that `flag` needs. Weights in fp16 are taken only where there are no others."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    wanted = _AUTOENCODER if flag == "--vae" else _MODEL
    unneeded = ["*.non_ema.*"] if flag == "--branch_from" else ["*.non_ema.*", "*optimizer.safetensors"]
    download = functools.partial(snapshot_download, repository, revision=commit, etag_timeout=10)
    try:
        folder = download(allow_patterns=wanted, ignore_patterns=[*unneeded, "*.fp16[.-]*"])
        if not any(Path(folder).rglob("*.safetensors")):
            download(allow_patterns=wanted, ignore_patterns=unneeded)
    except LocalEntryNotFoundError:  # diffusers caches only the files that it reads
        folder = download(allow_patterns="model_index.json")
        notice_once(f"warning: the Hub is out of reach, and the cached {repository} lacks its card or other files.")
    return Path(folder)
