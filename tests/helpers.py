"""Running the real commands quickly, and small inputs for them."""

import io
import json
import multiprocessing
import os
import runpy
import shutil
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from common.config import DataConfig
from common.data import open_data
from common.rng import Rng

ROOT = Path(__file__).resolve().parent.parent

# Each command is a process of its own, forked from a server that has already paid for the imports.
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["tests.warm"])


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def _child(argv, cwd, env, before, folder):
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    multiprocessing.set_start_method("fork", force=True)
    sys.path.insert(0, str(ROOT))
    exec(before, {})
    sys.argv = argv
    if argv[0].endswith(".py"):
        runpy.run_path(argv[0], run_name="__main__")
    else:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


class Process:
    """A script or a module, run as `__main__` after the Python text `before`."""

    def __init__(self, *argv, cwd=ROOT, env=None, before=""):
        self.folder = tempfile.mkdtemp()
        argv = [str(arg) for arg in argv]
        if argv[0].endswith(".py") and not Path(cwd, argv[0]).exists():
            argv[0] = str(ROOT / argv[0])
        self.process = _server.Process(
            target=_child, args=(argv, str(cwd), os.environ | (env or {}), before, self.folder)
        )
        self.process.start()

    def wait(self, seconds=180):
        self.process.join(seconds)
        hung = self.process.is_alive()
        self.process.kill()
        out, err = (Path(self.folder, name).read_text(errors="replace") for name in ("out", "err"))
        shutil.rmtree(self.folder)
        assert not hung, f"still running after {seconds} s:\n{err}"
        return Result(self.process.exitcode, out, err)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def spawn(*argv, processes=1, env=None, **options):
    """With several processes, each gets the environment that torchrun would give it."""
    if processes == 1:
        return [Process(*argv, env=env, **options)]
    shared = {
        "WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()), "TORCHELASTIC_RUN_ID": "test", **(env or {}),
    }  # fmt: skip
    return [Process(*argv, env=shared | {"RANK": str(i), "LOCAL_RANK": str(i)}, **options) for i in range(processes)]


def run(*argv, **options):
    results = [process.wait() for process in spawn(*argv, **options)]
    for result in results:
        assert result.code == 0, result.err
    return results[0]


def refused(*argv, **options):
    """The message of a command that must fail, on every process, without a traceback."""
    results = [process.wait() for process in spawn(*argv, **options)]
    for result in results:
        assert result.code == 1 and "Traceback" not in result.err and "error: " in result.err, result.err
    return results[0].err


def follow_advice(message, folder):
    """Run the command that ends a refusal."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", message.splitlines()[-1]], cwd=folder, env=os.environ | {"PATH": path}, check=True)


def launcher(config, *argv, env=None, cwd=ROOT):
    """The real `accelerate launch`, started and not yet waited for."""
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / f"accelerate_configs/{config}.yaml",
    ]
    command += ["--main_process_port", free_port()] if config == "multi_cpu" else []
    return subprocess.Popen(
        [str(arg) for arg in (*command, *argv)], cwd=cwd, env=os.environ | (env or {}),
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    )  # fmt: skip


def finish(process, seconds=240):
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    return Result(process.returncode, output, output)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


QUIET = ("--threads", 1, "--sample_every", 0, "--mixed_precision", "no", "--warmup_steps", 2, "--batch_size", 4)
SHARDED = {"ACCELERATE_USE_FSDP": "true"}  # as accelerate_configs/fsdp.yaml has the launcher set it
NANO = ("train_dit.py", "--model", "DiT-Nano", *QUIET)


def last(run_folder):
    return sorted(Path(run_folder).glob("checkpoints/step_*"))[-1]


def steps_saved(run_folder):
    return [int(path.name[5:]) for path in sorted(Path(run_folder).glob("checkpoints/step_*"))]


def tensors(folder):
    """Every tensor of a checkpoint, or of a run's last one."""
    folder = last(folder) if (Path(folder) / "checkpoints").is_dir() else folder
    return {f"{file.stem}/{k}": v for file in sorted(folder.glob("*.safetensors")) for k, v in load_file(file).items()}


def assert_identical(a, b):
    a, b = tensors(a), tensors(b)
    assert a.keys() == b.keys() and {"model", "ema", "optimizer"} <= {key.split("/")[0] for key in a}
    assert [key for key in a if not torch.equal(a[key], b[key])] == []


def log(run_folder, key=None):
    records = [json.loads(line) for line in Path(run_folder, "log.jsonl").read_text().splitlines()]
    return [record[key] for record in records if key in record] if key else records


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


def untouched(folder, *command, **options):
    """The message of a command that must be refused, and must leave the folder as it was."""
    before = snapshot(folder)
    message = refused(*command, "--output_dir", folder, **options)
    assert snapshot(folder) == before
    return message


def sample(source, folder, *flags, **options):
    """uint8 images from `common.sample`, as integers."""
    out = Path(folder) / f"{time.monotonic_ns()}.npz"
    run("common.sample", source, "--out", out, "--threads", 1, "--mixed_precision", "no", *flags, **options)
    return np.load(out)["arr_0"].astype(int)


def pictures(count, size=8, channels=1, classes=3, seed=0):
    """Noisy images whose brightness tells their class, sorted by class."""
    labels = np.arange(count) * classes // count
    noise = np.random.default_rng(seed).integers(0, 80, (count, size, size, channels))
    return (noise + labels[:, None, None, None] * (170 // max(1, classes - 1))).astype(np.uint8), labels


def opened(path, train=False, **flags):
    return open_data(DataConfig(data=str(path), **flags), train=train)


def contents(data):
    batches = [batch for _, batch in data.shares(16) if batch]
    return torch.cat([batch.x for batch in batches]).permute(0, 2, 3, 1).numpy(), torch.cat(
        [b.labels for b in batches]
    ).numpy()


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image.squeeze()) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def write_idx(folder, images, labels, prefix="train"):
    put(folder / f"{prefix}-images-idx3-ubyte", struct.pack(">4I", 0x803, *images.shape[:3]) + images.tobytes())
    put(folder / f"{prefix}-labels-idx1-ubyte", struct.pack(">2I", 0x801, len(labels)) + bytes(labels.tolist()))
    return folder


def write_folder(folder, images, labels=None):
    for index, image in enumerate(images):
        put(folder / ("" if labels is None else str(labels[index])) / f"{index:04d}.png", encoded(image))
    return folder


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_shard(path, images, labels, kind="PNG"):
    members = {}
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        members |= {f"{index:04d}.{kind.lower()}": encoded(image, kind), f"{index:04d}.cls": str(label).encode()}
    return write_tar(path, members)


def osu_text(objects=12, seed=0, mode=0):
    """A map of circles, sliders of every kind, and a spinner."""
    random, lines = np.random.default_rng(seed), []
    for i in range(objects):
        (x, y), time = random.integers(100, 280, 2), 1000 + 1500 * i
        curves = [f"L|{x + 90}:{y}", f"P|{x + 50}:{y + 40}|{x + 100}:{y}", f"C|{x + 40}:{y + 30}|{x + 90}:{y}",
                  f"B|{x + 30}:{y + 50}|{x + 60}:{y}|{x + 60}:{y}|{x + 90}:{y + 50}"]  # fmt: skip
        if i % 2:
            lines.append(
                f"{x},{y},{time},{2 + 4 * (i % 4 == 1)},2,{curves[i // 2 % 4]},{1 + i // 2 % 5},70,2|0,0:0|0:0,0:0:0:0:"
            )
        else:
            lines.append(f"{x},{y},{time},{1 + 4 * (i % 4 == 0)},8,0:0:0:0:")
    lines.append(f"256,192,{1000 + 1500 * objects},12,0,{2000 + 1500 * objects},0:0:0:0:")
    return f"""osu file format v14

[General]
AudioFilename: audio.mp3
Mode: {mode}

[Metadata]
Title:Test é
Artist:Test
Creator:generative-scripts
Version:Normal
BeatmapID:12

[Difficulty]
HPDrainRate:5
CircleSize:4
OverallDifficulty:5
SliderMultiplier:1.4

[TimingPoints]
0,400,4,2,1,60,1,0
5500,-50,4,1,2,80,0,1

[HitObjects]
""" + "\n".join(lines) + "\n"  # fmt: skip


def centred_fft(image):
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image, axes=(-2, -1)), norm="ortho"), axes=(-2, -1))


def write_h5(path, images, **others):
    """`images` is slices x [coils x] H x W."""
    import h5py

    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["kspace"] = (1e-6 * centred_fft(images)).astype(np.complex64)
        file.update(others)
    return path


def write_vae(folder, channels=1, latent_channels=4, seed=0, **settings):
    from diffusers import AutoencoderKL

    torch.manual_seed(seed)
    vae = AutoencoderKL(
        channels, channels, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, (8, 8),
        latent_channels=latent_channels, norm_num_groups=4, **settings,
    )  # fmt: skip
    vae.save_pretrained(folder)
    return vae.eval()


def write_unet(folder, prediction="epsilon", schedule="linear", **settings):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=8, in_channels=3, out_channels=3, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
        block_out_channels=(8,), layers_per_block=1, norm_num_groups=4, **settings,
    )  # fmt: skip
    scheduler = DDPMScheduler(prediction_type=prediction, beta_schedule=schedule, clip_sample=False)
    DDPMPipeline(unet, scheduler).save_pretrained(folder)
    return unet.eval(), scheduler


def pipeline_pictures(unet, scheduler, steps, num=2):
    """Those of diffusers' own pipeline, from the noise that our samples of seed 0 have."""
    import diffusers

    rng, is_ddim = Rng(0, "sample", positions=range(num)), isinstance(scheduler, diffusers.DDIMScheduler)
    noise = rng.normal(unet.config.in_channels, *[unet.config.sample_size] * 2)
    pipeline = (diffusers.DDIMPipeline if is_ddim else diffusers.DDPMPipeline)(unet, scheduler)
    pipeline.set_progress_bar_config(disable=True)
    with mock.patch(f"{type(pipeline).__module__}.randn_tensor", return_value=noise):
        return 255 * pipeline(num, generator=rng.generators(), num_inference_steps=steps, output_type="np").images


WORDS = ["<pad>", "</s>", "<unk>", "a", "dark", "gray", "light", "square"]


def write_text_encoder(folder, kind="T5", seed=0):
    """A tiny random model of that family, with a token for each of WORDS."""
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>").save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = dict(
        vocab_size=len(WORDS), hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    if kind == "T5":
        model = transformers.T5Model(
            transformers.T5Config(vocab_size=len(WORDS), d_model=16, d_kv=8, d_ff=16, num_layers=1)
        )
    elif kind == "CLIP":
        model = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    else:
        model = transformers.BertModel(transformers.BertConfig(**sizes))
    model.save_pretrained(folder)
    return model.eval()


def write_vision_model(folder):
    """A tiny DINOv2, which resizes both its images and its table of positions."""
    import transformers

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=20, patch_size=4)
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    put(folder / "preprocessor_config.json", b'{"size": 12}')
    return folder


def randomize(model, std=0.05):
    """Zero-initialised layers would hide most differences."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=std)
    return model.eval()


# A line here puts a script through the checks of test_backends.py, test_gpu.py and test_xla.py.
CASES = {
    "dit": "train_dit.py --model DiT-Nano --data {images} --flip",
    "dit-augment": "train_dit.py --model DiT-Nano --data {images} --augment 0.5 --dropout 0.2",
    "dit-align": "train_dit.py --model DiT-Nano --data {images} --align {classifier}",
    "dit-paper": "train_dit.py --model DiT-Nano --data {images} --recipe paper",
    "beatmaps": "train_dit.py --model DiT-Nano --data {maps} --seq_len 16 --stride 8",
    "mri": "train_dit.py --model DiT-Nano --data {scans}",
    "conditions": "train_dit.py --model DiT-Nano --data {captioned}/images --condition_data {captioned}/partners "
    "--text_encoder {captioned}/encoder --crop resized --flip",
    "tae": "train_tae.py --model tae_nano --data {images}",
    "speedup": "train_speedup.py --teacher {teacher} --nfe 2 --guidance 1.5 --lr 1e-3 --sampler_lr 3e-4",
    "match": "train_speedup.py --teacher {teacher} --nfe 1 --match {classifier}",
    "hsivi": "train_speedup.py --teacher {teacher} --method hsivi --nfe 2 --critic_steps 3",
    "get": "train_get.py --model GET-Nano --teacher {teacher} --teacher_steps 2 --num_pairs 22 --start noise",
    "minimal": "examples/train_minimal.py --depth 2 --heads 1 --patch_size 4 --data {images}",
}


def edm2_features(weights, images, heads):
    """FD-DINOv2's features of uint8 (N, H, W, 3) images, from transformers' tensors but with none of its code."""
    F = torch.nn.functional

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-6)

    x = F.interpolate(torch.from_numpy(images).permute(0, 3, 1, 2).float(), (224, 224), mode="bicubic", antialias=True)
    x = (x / 255 - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]
    x = F.conv2d(x, *(weights[f"embeddings.patch_embeddings.projection.{part}"] for part in ("weight", "bias")), 14)
    table = weights["embeddings.position_embeddings"]
    x = x + F.interpolate(table[:, 1:].mT.reshape(1, -1, 37, 37), scale_factor=16.1 / 37, mode="bicubic")
    x = torch.cat([(weights["embeddings.cls_token"] + table[:, :1]).expand(len(x), -1, -1), x.flatten(2).mT], dim=1)
    for block in (f"encoder.layer.{i}" for i in range(sum(name.endswith("norm1.bias") for name in weights))):
        parts = (
            linear(norm(x, f"{block}.norm1"), f"{block}.attention.attention.{part}")
            for part in ("query", "key", "value")
        )
        mixed = F.scaled_dot_product_attention(*(part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts))
        mixed = linear(mixed.transpose(1, 2).flatten(2), f"{block}.attention.output.dense")
        x = x + weights[f"{block}.layer_scale1.lambda1"] * mixed
        hidden = F.gelu(linear(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
        x = x + weights[f"{block}.layer_scale2.lambda1"] * linear(hidden, f"{block}.mlp.fc2")
    return norm(x, "layernorm")[:, 0]
