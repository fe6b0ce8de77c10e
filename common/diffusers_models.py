"""Loading one of diffusers' models from its folder, with every tensor or not at all."""

from pathlib import Path
from typing import Any

import torch

from common.errors import UserError, brief

_STEM = "diffusion_pytorch_model"


def weight_files(folder: Path) -> list[Path]:
    """One file, or shards and their index. The fp16 variant counts only where there is nothing else."""
    for variant in ("", ".fp16"):
        if (whole := folder / f"{_STEM}{variant}.safetensors").is_file():
            return [whole]
        if (index := folder / f"{_STEM}.safetensors.index{variant}.json").is_file():
            return [*sorted(folder.glob(f"{_STEM}{variant}-*-of-*.safetensors")), index]
    return []


def load(kind: str, folder: Path, flag: str) -> Any:
    import diffusers

    if not (found := weight_files(folder)):
        how = "with its folder or Hub id as SOURCE, and then pass --vae vae"
        save = f"diffusers.{kind}.from_pretrained('SOURCE').save_pretrained('vae')"
        if kind == "UNet2DModel":
            how = "with the pipeline's folder or Hub id as SOURCE, and then give the folder pipeline"
            save = "diffusers.DiffusionPipeline.from_pretrained('SOURCE').save_pretrained('pipeline')"
        raise UserError(
            f"{flag} {folder} has no {_STEM}.safetensors. A .bin is a pickle, which can run code, and is never read. "
            f'If you trust it, convert it once, {how}:\n  python -c "import diffusers; {save}"'
        )
    try:
        with torch.random.fork_rng(devices=[]):  # loading must not shift the weights of a model made next
            model, report = getattr(diffusers, kind).from_pretrained(
                folder,
                variant="fp16" if ".fp16" in found[-1].name else None,
                use_safetensors=True,
                low_cpu_mem_usage=False,
                output_loading_info=True,
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"{flag}: {found[-1]} is damaged ({brief(error)}).") from None
    require_all(report, found[-1])
    return model


def require_all(report: dict[str, Any], source: Path) -> None:
    """diffusers only warns of the tensors that a file lacks, and leaves them uninitialised."""
    if missing := sorted(report["missing_keys"]):
        other = f" It has others, such as {min(report['unexpected_keys'])}." if report["unexpected_keys"] else ""
        raise UserError(f"{source} lacks {len(missing)} of its model's tensors, such as {missing[0]}.{other}")
