"""The TPU path, on XLA's CPU backend. `.ci/run` makes the environment that these need."""

import collections
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from helpers import (
    CASES,
    NANO,
    QUIET,
    ROOT,
    WORDS,
    config,
    finish,
    launcher,
    log,
    pictures,
    put,
    run,
    steps_saved,
    tensors,
    wait_for,
    write_folder,
    write_vae,
    write_vision_model,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch-xla")
XLA = {"USE_TORCH_XLA": "1", "ACCELERATE_USE_CPU": "false", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
XLA["XLA_FLAGS"] = (  # the same graphs, compiled several times sooner
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false"
)


def on_xla(*argv, **env):
    result = finish(launcher("tpu", *argv, env=XLA | env))
    assert result.code == 0, result.out
    return result


def without_a_launcher(*argv, **env):
    command = [sys.executable, *map(str, argv)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | XLA | env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result


MORE = {  # beside the cases that every backend gets
    "captions": "train_dit.py --model DiT-Nano --data {sentences} --text_encoder {captioned}/encoder --batch_size 8",
    "moved-conditions": "train_dit.py --model DiT-Nano --data {captioned}/images --condition_data {captioned}/partners "
    "--vae {vae} --align {classifier} --augment 0.5",
    "arrays": "train_dit.py --model DiT-Nano --data {arrays}",
    "latents": "train_dit.py --model DiT-Nano --data {images} --vae {vae} --crop resized",
    "lora": "train_dit.py --data {images} --init_from {teacher} --lora 2",
    "hub-align": "train_dit.py --model DiT-Nano --data {images} --align {vit}",
    "hub-perceptual": "train_tae.py --model tae_nano --data {images} --perceptual {vit} --max_steps 10",
}


@pytest.fixture(scope="session")
def inputs(shared, images, maps, scans, teacher, classifier, captioned):
    """Among the sentences, some repeat within a batch, and new ones keep coming."""
    random = np.random.default_rng(0)
    for index in range(60):
        words = random.choice(WORDS[3:], 4) if index % 2 else WORDS[3 + index % 3 :]
        put(shared / f"sentences/{index:04d}.txt", " ".join(words).encode())
    write_folder(shared / "sentences", pictures(60)[0])
    np.save(shared / "arrays.npy", random.normal(size=(20, 2, 8, 8)))
    write_vae(shared / "xla_vae")
    made = dict(sentences=shared / "sentences", arrays=shared / "arrays.npy", vae=shared / "xla_vae")
    given = dict(images=images, maps=maps, scans=scans, teacher=teacher, classifier=classifier, captioned=captioned)
    return made | given | {"vit": write_vision_model(shared / "vit")}


def assert_same_weights(ours, cpu, start):
    """Each file's weights lie where the CPU's do, to a hundredth of the way that they have come from `start`."""
    ours, cpu, start = map(tensors, (ours, cpu, start))
    assert ours.keys() == cpu.keys()
    for part in {name.split("/")[0] for name in cpu if "optimizer" not in name}:
        names = [name for name in cpu if name.startswith(f"{part}/")]
        error, way = (sum((side[name] - cpu[name]).square().sum() for name in names) ** 0.5 for side in (ours, start))
        assert error < 0.01 * way, part


@pytest.mark.parametrize("name", CASES | MORE)
def test_ten_steps_with_a_resume_give_the_cpu_s_weights_from_steady_graphs(name, inputs, tmp_path):
    script, *own = (word.format(**inputs) for word in (CASES | MORE)[name].split())
    flags = (script, *QUIET, *own, "--max_steps", 10, "--log_every", 0, "--num_workers", 0)
    run(*flags, "--output_dir", tmp_path / "cpu", "--keep_every", 1)
    run(*flags, "--output_dir", tmp_path / "xla", "--stop_at", 1)
    output = without_a_launcher("tests/xla_probe.py", tmp_path, *flags, "--output_dir", tmp_path / "xla").stderr
    assert "Resuming" in output and "1 x xla (the host CPU)" in output
    assert_same_weights(tmp_path / "xla", tmp_path / "cpu", tmp_path / "cpu/checkpoints/step_0000001")
    counters = json.loads((tmp_path / "0.json").read_text())["counters"]  # as each step starts
    warm = counters["8" if name in ("hsivi", "hub-perceptual") else "5"]  # those have steps of two kinds
    assert warm[0] > 0 and counters["10"] == [*warm[:2], []]


def test_float32_stays_float32_under_the_launcher_s_bf16(images, tmp_path):
    flags = (
        "tests/xla_probe.py",
        tmp_path,
        *NANO,
        "--data",
        images,
        "--max_steps",
        2,
        "--output_dir",
        tmp_path / "run",
    )
    on_xla(*flags, XLA_USE_BF16="1", XLA_DOWNCAST_BF16="1")  # as it sets them on a TPU
    assert json.loads((tmp_path / "0.json").read_text())["products"] == "highest"
    weights = tensors(tmp_path / "run")["ema/blocks.0.qkv.weight"]
    assert (weights != weights.bfloat16()).float().mean() > 0.9


def test_the_launcher_runs_the_named_script_and_not_the_installed_one(images, tmp_path):
    text = (ROOT / "train_dit.py").read_text()
    put(
        tmp_path / "mine/train_dit.py",
        text.replace("    accelerator = start(cfg)", "    raise UserError('edited')").encode(),
    )
    result = finish(launcher("tpu", "mine/train_dit.py", "--data", images, env=XLA, cwd=tmp_path))
    assert result.code != 0 and "error: edited" in result.out, result.out


@pytest.mark.parametrize("config, words", [("tpu", "found no TPU"), ("cpu", "USE_TORCH_XLA=0")])
def test_xla_on_the_host_is_refused_unless_the_user_chose_it(config, words, tmp_path, monkeypatch):
    """The variable is set after the start, as torch-xla itself sets it where it finds no TPU."""
    put(tmp_path / "sitecustomize.py", b"import os; os.environ['PJRT_DEVICE'] = 'CPU'")
    monkeypatch.delenv("PJRT_DEVICE")
    env = XLA | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    result = finish(launcher(config, *NANO, "--output_dir", tmp_path / "run", env=env))
    assert result.code != 0 and words in result.out and not (tmp_path / "run").exists(), result.out


@pytest.mark.parametrize(  # one for each kind of preview. The test of ten steps has every case's graphs
    "case", ["dit", "dit-paper", "beatmaps", "mri", "conditions", "tae", "speedup", "hsivi", "get"], indirect=True
)
def test_it_trains_with_steady_graphs_previews_and_saves(case, tmp_path):
    flags = (*case, "--output_dir", tmp_path / "run", "--mixed_precision", "auto", "--max_steps", 16, "--log_every", 0)
    without_a_launcher(
        "tests/xla_probe.py", tmp_path, *flags, "--stop_at", 14, "--sample_every", 14, "--num_workers", 0
    )
    report = json.loads((tmp_path / "0.json").read_text())
    assert report["device"] == "xla" and report["dtypes"] == ["torch.bfloat16"]
    # HSIVI has met each of its kinds of step twice by step 7. The counters are read at the start of a step.
    compiles, reads, fallbacks = report["counters"]["8" if "hsivi" in case else "4"]
    assert compiles > 0 and fallbacks == [] and report["counters"]["14"] == [compiles, reads, []]

    assert steps_saved(tmp_path / "run") == [14] and (tmp_path / "run/samples/step_0000014.png").exists()
    assert {value.dtype for value in tensors(tmp_path / "run").values()} == {torch.float32}
    run("common.sample", tmp_path / "run", "--out", tmp_path / "without_xla.png", "--num", 2)
    assert (tmp_path / "without_xla.png").exists()


@pytest.mark.parametrize("case", ["tae"], indirect=True)
def test_a_loss_that_begins_halfway_compiles_once_more_and_latent_noise_never_does(case, tmp_path):
    flags = (*case, "--output_dir", tmp_path / "run", "--mixed_precision", "auto", "--max_steps", 16, "--log_every", 0)
    flags += ("--loss", "spectral", "--latent_noise", 1, "--stop_at", 14, "--num_workers", 0)
    without_a_launcher("tests/xla_probe.py", tmp_path, *flags)
    counters = json.loads((tmp_path / "0.json").read_text())["counters"]
    compiles, reads, _ = counters["4"]
    assert counters["9"] == [compiles, reads, []] and counters["10"] == counters["14"] == [compiles + 1, reads, []]


@pytest.mark.parametrize("case", ["dit"], indirect=True)
def test_the_launcher_resumes_a_script_with_loader_workers_and_its_sigterm_saves(case, tmp_path):
    flags = (*case, "--output_dir", tmp_path, "--max_steps", 10**6, "--save_every", 0)
    run(*flags, "--stop_at", 8)
    job = launcher("tpu", "tests/xla_probe.py", tmp_path, *flags, "--num_workers", 1, env=XLA | {"LIKE_LIBTPU": "1"})
    try:
        wait_for(lambda: (tmp_path / "log.jsonl").read_text().count("\n") > 9, 120)
    finally:
        job.terminate()
    result = finish(job, 60)
    assert result.code == 143 and "Resuming" in result.out, result.out
    assert steps_saved(tmp_path) == [8, log(tmp_path, "step")[-1]]


def test_an_error_in_one_replica_ends_the_job(images, tmp_path):
    flags = (*NANO, "--data", images, "--optimizer", "adamw", "--output_dir", tmp_path / "run")
    env = XLA | {"CPU_NUM_DEVICES": "2", "PJRT_CPU_ASYNC_CLIENT": "0", "FAILING_REPLICA": "1"}
    result = finish(launcher("tpu", "tests/xla_probe.py", tmp_path, *flags, env=env))
    assert result.code != 0 and "in one replica" in result.out and "others on its host are stopped" in result.out
    assert "BrokenBarrierError" not in result.out  # which is how the probe's own patience ends


def test_a_plain_command_on_a_host_with_several_devices_takes_one(teacher, classifier):
    flags = (teacher, "--features", classifier, "--num", 8, "--steps", 2, "--mixed_precision", "no", "--json")
    scores = json.loads(without_a_launcher("-m", "common.eval_fid", *flags, CPU_NUM_DEVICES="2").stdout)
    assert scores["fid"] == pytest.approx(run("common.eval_fid", *flags).json["fid"], rel=0.02)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 1)
        self.mean = nn.Buffer(torch.randn(8, 1, 1))

    def forward(self, x: torch.Tensor):
        return F.avg_pool2d((self.conv(x) - self.mean).tanh(), 2).flatten(1)


class TinyInception(nn.Module):
    """The interface and the layer names of inception-2015-12-05.pt, with both parameters and buffers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(collections.OrderedDict(conv=nn.Conv2d(3, 4, 11, 96), mixed_6=Mixed()))
        self.output = nn.Linear(32, 10)

    def forward(self, x: torch.Tensor, return_features: bool = False):
        theta = torch.eye(2, 3, device=x.device).repeat(x.shape[0], 1, 1)
        grid = F.affine_grid(theta, [x.shape[0], 3, 299, 299], align_corners=False)
        return self.layers((F.grid_sample(x, grid, padding_mode="border", align_corners=False) - 128) / 128)


# clean-fid insists on 2,048 features, whose eigendecompositions take seconds.
NARROW = "from cleanfid.inception_torchscript import InceptionV3W as W; W.forward = lambda self, x: self.base(x)\n"


def test_a_torchscript_network_gives_the_cpu_s_scores_in_training_and_afterwards(images, tmp_path):
    torch.manual_seed(0)
    torch.jit.script(TinyInception()).save(network := str(tmp_path / "inception.pt"))

    def with_xla(module, *flags):  # and with a cache of its own, so that it measures the reference too
        code = f"{NARROW}import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
        return without_a_launcher("-c", code, *flags, GENERATIVE_SCRIPTS_CACHE=str(tmp_path / "cache"))

    training = (*NANO[1:], "--data", images, "--max_steps", 1, "--num_workers", 0)
    training += ("--fid_every", 1, "--fid_num", 8, "--inception_file", network, "--output_dir")
    run("train_dit.py", *training, tmp_path / "cpu", before=NARROW)
    assert "1 x xla" in with_xla("train_dit", *training, tmp_path / "xla").stderr
    assert log(tmp_path / "xla", "fid") == pytest.approx(log(tmp_path / "cpu", "fid"), rel=1e-3)

    np.savez(tmp_path / "made.npz", pictures(12, classes=2, seed=2)[0])
    scoring = (tmp_path / "made.npz", "--ref", images, "--protocol", "adm", "--inception_file", network, "--json")
    expected = run("common.eval_fid", *scoring, before=NARROW).json
    scores = json.loads(with_xla("common.eval_fid", *scoring).stdout)
    for name in ("fid", "sfid", "inception_score", "precision", "recall"):
        assert scores[name] == pytest.approx(float(expected[name]), rel=1e-4), name


@pytest.mark.parametrize("case", ["dit", "tae", "speedup", "match", "get"], indirect=True)  # each loop
def test_two_replicas_end_with_equal_weights_and_follow_the_cpu(case, tmp_path):
    """The CPU takes the first steps, since threads share the generator that makes the initial weights."""
    flags = (*case, "--max_steps", 7)
    run(*flags, "--output_dir", tmp_path / "cpu")
    run(*flags, "--output_dir", tmp_path / "xla", "--stop_at", 2)
    on_xla(
        "tests/xla_probe.py",
        tmp_path,
        *flags,
        "--output_dir",
        tmp_path / "xla",
        CPU_NUM_DEVICES="2",
        PJRT_CPU_ASYNC_CLIENT="0",
    )
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in (0, 1))
    assert config(tmp_path / "xla")["num_processes"] == json.loads((tmp_path / "0.json").read_text())["replicas"] == 2
    assert [key for key in first if not torch.equal(first[key], second[key])] == []
    assert log(tmp_path / "xla", "loss") == pytest.approx(log(tmp_path / "cpu", "loss"), rel=1e-3)


def test_fresh_replicas_start_from_the_first_one_s_weights(images, tmp_path):
    flags = (
        "train_dit.py",
        "--model",
        "DiT-Nano",
        "--data",
        images,
        "--max_steps",
        3,
        "--batch_size",
        8,
        "--sample_every",
        0,
    )
    flags += ("--gradient_accumulation_steps", 2, "--gradient_checkpointing", "--output_dir", tmp_path / "run")
    on_xla("tests/xla_probe.py", tmp_path, *flags, CPU_NUM_DEVICES="2", PJRT_CPU_ASYNC_CLIENT="0")
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in (0, 1))
    assert (
        first["model/output.weight"].any() and [key for key in first if not torch.equal(first[key], second[key])] == []
    )
