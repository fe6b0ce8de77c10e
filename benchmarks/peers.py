"""Each command as users call it, on a small and a large input, beside a peer.

Every network is untrained, and both sides have the same precision.
"""

import io
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks.commands import FIRST_STEP, photo
from benchmarks.harness import Row, in_turns, python
from common import backend, encode_data, open_data
from common.config import DataConfig
from common.pretrained import load

_STEPS = 10
_PIPELINE = """
import sys, numpy, torch, diffusers
folder, num, steps, out, device, precision = sys.argv[1:]
pipeline = diffusers.DiffusionPipeline.from_pretrained(folder).to(device)
torch.autocast(device, torch.bfloat16, enabled=precision != "no").__enter__()
first = [0] * int(num) if isinstance(pipeline, diffusers.DiTPipeline) else int(num)
numpy.savez(out, (255 * pipeline(first, num_inference_steps=int(steps), output_type="np").images).astype("uint8"))
"""
_CLEAN_FID = """
import sys, torch
from cleanfid import fid
from common import load_features
network, made, real = load_features(sys.argv[1]), *sys.argv[2:]
print(fid.compute_fid(
    made, real, custom_feat_extractor=lambda x: network.measure(x)[0], custom_fn_resize=lambda x: x.astype("float32"),
    device=next(network.parameters()).device, num_workers=0, use_dataparallel=False,
))
"""
_TORCH_FIDELITY = """
import os, sys, numpy, torch, torch_fidelity
from common import backend, load_features
from common.pretrained import load
backend.connect()
network, made, real, num = load_features(sys.argv[1]), *sys.argv[2:]
class Same(torch_fidelity.FeatureExtractorBase):
    get_provided_features_list = staticmethod(lambda: ("last",))
    get_default_feature_layer_for_metric = staticmethod(lambda metric: "last")
    can_be_compiled = staticmethod(lambda: False)
    def __init__(self, name, features_list, **_): super().__init__(name, features_list)
    def forward(self, x): return (network.measure(x)[0],)
class Samples(torch.utils.data.Dataset):
    def __init__(self, images): self.images = images
    def __len__(self): return len(self.images)
    def __getitem__(self, i): return torch.from_numpy(numpy.array(self.images[i])).permute(2, 0, 1)
torch_fidelity.register_feature_extractor("same", Same)
made = Samples(load(made).images(int(num))) if os.path.exists(f"{made}/config.json") else made
torch_fidelity.calculate_metrics(
    input1=made, input2=real, feature_extractor="same", fid=True, kid=True, prc=True,
    kid_subset_size=min(1000, int(num)), cuda=torch.cuda.is_available(), cache=False, samples_find_deep=True,
)
"""
_IMAGEFOLDER = """
import sys, datasets, torch
data = datasets.load_dataset("imagefolder", data_dir=sys.argv[1], cache_dir=sys.argv[2], split="train")
next(iter(torch.utils.data.DataLoader(data.with_format("torch"), 64, shuffle=True)))
"""


def _small_vae() -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL(3, 3, ("DownEncoderBlock2D",) * 3, ("UpDecoderBlock2D",) * 3, (32, 32, 64)).eval()


def _write_images(folder: Path, count: int, side: int) -> Path:
    """Crops of one photograph, in two classes."""
    whole, random = Image.open(io.BytesIO(photo(0))), np.random.default_rng(count)
    for index, (left, top) in enumerate(random.integers(0, 300, (count, 2)).tolist()):
        (folder / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        whole.crop((left, top, left + side, top + side)).save(folder / "ab"[index % 2] / f"{index}.png")
    return folder


def _with_empty_cache(root: Path, job: Callable[[], object]) -> None:
    with mock.patch.dict(os.environ, GENERATIVE_SCRIPTS_CACHE=tempfile.mkdtemp(dir=root)):
        job()


def sampling(on_cpu: bool, turns: int) -> Iterator[Row]:
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(32, block_out_channels=(32, 64), layers_per_block=1, **blocks)
    transformer = diffusers.DiTTransformer2DModel(6, 64, 4, 8, 4, sample_size=16).eval()
    for block in transformer.transformer_blocks:  # as in the published model
        block.norm1.emb.load_state_dict(transformer.transformer_blocks[0].norm1.emb.state_dict())
    pipelines = {
        "a UNet": diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler()),
        "a converted DiT": diffusers.DiTPipeline(transformer, _small_vae(), diffusers.DDIMScheduler(clip_sample=False)),
    }
    for name, pipeline in pipelines.items():
        with tempfile.TemporaryDirectory() as folder:
            pipeline.save_pretrained(theirs := f"{folder}/pipeline")
            pipeline.to(device := backend.connect().device).set_progress_bar_config(disable=True)
            ours, is_dit = theirs, pipeline is pipelines["a converted DiT"]
            if is_dit:
                python("-m", "common.convert", theirs, ours := f"{folder}/converted")
            model, guidance = load(ours), 4.0 if is_dit else None  # that pipeline's default
            for num in (2, 48):
                ours_took, theirs_took = in_turns(
                    min(turns, 3),
                    partial(model.images, num, steps=_STEPS, sampler="ddim", guidance=guidance),
                    partial(backend.inference()(pipeline), [0] * num if is_dit else num, num_inference_steps=_STEPS),
                )
                yield Row(f"`images({num})` of {name}", "its pipeline", ours_took, theirs_took)
                flags = ("--num", num, "--steps", _STEPS, "--sampler", "ddim", *("--guidance", guidance) * is_dit)
                ours_took, theirs_took = in_turns(
                    min(turns, 2),
                    partial(python, "-m", "common.sample", ours, *flags, "--out", f"{folder}/ours.npz"),
                    partial(
                        python,
                        "-c",
                        _PIPELINE,
                        theirs,
                        num,
                        _STEPS,
                        f"{folder}/theirs.npz",
                        device.type,
                        backend.job.precision,
                    ),
                )
                yield Row(f"`common.sample`, {num} of {name}", "a script with its pipeline", ours_took, theirs_took)


def scoring(on_cpu: bool, turns: int) -> Iterator[Row]:
    """With nothing cached. torch-fidelity also gives KID, precision and recall, as we do, and clean-fid only FID."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        once = ("--data", _write_images(root / "few", 20, 32), "--max_steps", 1, "--sample_every", 0, "--output_dir")
        python("examples/train_classifier.py", *once, network := root / "classifier")
        python("train_dit.py", *once, model := root / "dit")
        for count in (200, 5000):
            made, real = (_write_images(root / f"{count + i}", count + i, 32) for i in (0, 1))
            for what, source, num in (("a folder", made, count), ("a model", model, min(count, 1000))):
                command = ("-m", "common.eval_fid", source, "--ref", real, "--features", network, "--num", num)
                peers: dict[str, tuple[object, ...]] = {"torch-fidelity": (_TORCH_FIDELITY, network, source, real, num)}
                peers |= {"clean-fid": (_CLEAN_FID, network, made, real)} if source == made else {}
                jobs = (partial(python, "-c", *words) for words in peers.values())
                ours, *theirs = in_turns(
                    min(turns, 2), partial(_with_empty_cache, root, partial(python, *command)), *jobs
                )
                for peer, times in zip(peers, theirs, strict=True):
                    yield Row(f"`eval_fid`, {num:,} of {what} against {count:,}", peer, ours, times)


def latents(on_cpu: bool, turns: int) -> Iterator[Row]:
    from diffusers import AutoencoderKL
    from torchvision import datasets, transforms

    device = backend.connect().device

    @backend.inference()
    def plain_loop(images: Path) -> None:
        vae = AutoencoderKL.from_pretrained(images.parent / "vae").to(device)
        loader = torch.utils.data.DataLoader(datasets.ImageFolder(images, transforms.ToTensor()), 32)
        encoded = [vae.encode(2 * x.to(device) - 1).latent_dist.mean.float().cpu() for x, _ in loader]
        np.save(images.with_suffix(".npy"), torch.cat(encoded).numpy())

    def fill(images: Path) -> None:
        encode_data(open_data(DataConfig(data=str(images))), str(images.parent / "vae"))

    with tempfile.TemporaryDirectory() as folder:
        _small_vae().save_pretrained((root := Path(folder)) / "vae")
        for count in (32, 600):
            images = _write_images(root / str(count), count, 64)
            jobs = partial(_with_empty_cache, root, partial(fill, images)), partial(plain_loop, images)
            ours, theirs = in_turns(min(turns, 3), *jobs)
            yield Row(f"the latent cache of {count} images", "a plain loop", ours, theirs)


def tables(on_cpu: bool, turns: int) -> Iterator[Row]:
    """To the end of a first step, beside a first batch. A second start finds a cache, and ours a checkpoint."""
    for count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            sources = itertools.cycle(list(_write_images(root / "sources", 20, 16).glob("*/*")))
            (data := root / "data").mkdir()
            rows = [{"file_name": f"{index}.png", "label": "ab"[index % 2]} for index in range(count)]
            for row in rows:
                os.link(next(sources), data / row["file_name"])
            (data / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
            command = ("train_dit.py", "--data", data, "--output_dir", root / "run", "--sample_every", 0)
            with mock.patch.dict(os.environ, GENERATIVE_SCRIPTS_CACHE=f"{root}/ours", HF_HUB_OFFLINE="1"):
                jobs = (
                    partial(python, "-c", FIRST_STEP, *command),
                    partial(python, "-c", _IMAGEFOLDER, data, root / "hf"),
                )
                ours, theirs = in_turns(1, *jobs)
                yield Row(f"start on {count:,} files with a table", "`datasets`' imagefolder", ours, theirs)
                python(*command, "--stop_at", 1)
                ours, theirs = in_turns(1, *jobs)
                yield Row(f"resume on {count:,} files with a table", "the same, cached", ours, theirs)
