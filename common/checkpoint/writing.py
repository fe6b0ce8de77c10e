"""A checkpoint in memory, and how it gets to the disk."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from common import files, privacy
from common.backend.sharding import whole
from common.config import publishable
from common.config.stored import FORMAT_VERSION
from common.errors import UserError


def _is_finite(value: Tensor) -> bool:
    """By NumPy. In the writing thread, torch would start a second OpenMP team, which slows every later CPU step."""
    return bool(np.isfinite((value.float() if value.dtype == torch.bfloat16 else value).numpy()).all())


@dataclass
class Snapshot:
    """All that a checkpoint will hold. It keeps copies on the host, so training may go on while it is written."""

    config: dict[str, Any]
    tensors: Mapping[str, Mapping[str, Tensor]]  # each entry becomes <name>.safetensors
    extras: Mapping[str, Path | bytes]

    def __post_init__(self) -> None:
        self.config = json.loads(json.dumps(privacy.public_config(self.config), default=str))
        self.tensors = {
            name: {key: whole(value.detach()).to("cpu", copy=True).contiguous() for key, value in values.items()}
            for name, values in self.tensors.items()
        }

    def write(self, folder: Path, replaces_folder: bool = True) -> None:
        """All of it, or nothing."""
        with files.atomic(folder, replaces_folder) as partial:
            partial.mkdir()
            first_with: dict[int, str] = {}
            for name, values in self.tensors.items():
                if (twin := first_with.setdefault(id(values), name)) != name:
                    files.link(partial / f"{twin}.safetensors", partial / f"{name}.safetensors")
                    continue
                for key, value in values.items():
                    if value.is_floating_point() and not _is_finite(value):
                        raise UserError(
                            f"'{key}' in {name} is not finite, so {folder} was not written. "
                            "Earlier checkpoints are intact: resume with a lower --lr."
                        )
                file = partial / f"{name}.safetensors"
                save_file(dict(values), file, metadata={"format": "pt"})
                file.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
            for name, content in self.extras.items():
                if isinstance(content, bytes):
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    (partial / name).write_bytes(content)
                else:
                    files.link(content, partial / name)
            written = [path for path in sorted(partial.rglob("*")) if path.is_file()]
            sizes = {path.relative_to(partial).as_posix(): path.stat().st_size for path in written}
            checksums = {f"{name}.safetensors": files.checksum(values) for name, values in self.tensors.items()}
            config = {"format_version": FORMAT_VERSION, **self.config, "files": sizes, "checksums": checksums}
            (partial / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def write_detached(self, folder: Path) -> None:
        """The same in a process of its own, which goes on if a launcher loses patience and kills this one."""
        try:
            child = os.fork()
        except OSError:  # too little memory
            return self.write(folder)
        if not child:
            try:
                os.setsid()
                torch.set_num_threads(1)  # a fork has lost the others
                self.write(folder)
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            self.write(folder)  # to learn why


def write(
    folder: Path,
    config: dict[str, Any],
    tensors: Mapping[str, Mapping[str, Tensor]],
    extras: Mapping[str, Path | bytes],
) -> None:
    """A checkpoint that no run made, such as a converted one. Its tensors stand still, so they are not copied."""
    carried = {name: publishable(each) if isinstance(each, Path) else each for name, each in extras.items()}
    snapshot = Snapshot(config, {}, carried)
    packed = {id(each): {key: value.contiguous() for key, value in each.items()} for each in tensors.values()}
    snapshot.tensors = {name: packed[id(each)] for name, each in tensors.items()}
    snapshot.write(folder, replaces_folder=False)
