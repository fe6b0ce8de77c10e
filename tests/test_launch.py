"""A launch gets the devices that it asks for, and a cluster's faults are met before they cost anything."""

import os
import re
import sysconfig

import httpx
import numpy as np
import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError

from common import backend, files
from common.backend import launch
from common.data import images as decoded

from helpers import NANO, ROOT, finish, launcher, pictures, put, run, spawn, steps_saved, write_vae

NO_GPU = {"ACCELERATE_USE_CPU": "false", "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("name", ["gpu", "multi_gpu", "fsdp"])
def test_a_config_for_gpus_stops_where_there_is_none(name, images, tmp_path):
    flags = ("--num_processes", 1 if name == "gpu" else 2, "--main_process_port", 0)
    result = finish(launcher(name, *flags, *NANO, "--data", images, "--output_dir", tmp_path / "run", env=NO_GPU))
    assert result.code != 0 and "asks for GPUs" in result.out and not (tmp_path / "run").exists(), result.out


def test_the_config_for_cpu_processes_needs_no_variable(images, tmp_path):
    result = finish(
        launcher("multi_cpu", *NANO, "--data", images, "--max_steps", 1, "--output_dir", tmp_path, env=NO_GPU)
    )
    assert result.code == 0 and "2 x cpu" in result.out, result.out


def test_the_readme_and_ci_install_the_same_pins():
    assert "pip install -q -r requirements-tpu.txt && accelerate launch" in (ROOT / "README.md").read_text()
    assert "requirements-tpu.txt" in (ROOT / ".ci/run").read_text()
    pins = dict(re.findall(r"(.*)==(.*)", (ROOT / "requirements-tpu.txt").read_text()))
    assert pins["torch"] == pins["torch_xla[tpu]"]


def test_xla_s_replicas_share_the_cores_and_the_disk(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 96)
    alone = decoded._budget()
    monkeypatch.setenv("PJRT_LOCAL_PROCESS_COUNT", "8")
    assert backend.cores_per_process() == 12 and decoded._budget() == pytest.approx(alone / 8, rel=0.2)


def test_a_gpu_without_python_s_headers_runs_uncompiled(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    assert not launch._choose_compile(None, torch.device("cuda")) and "Python.h" in capsys.readouterr().err
    (tmp_path / "Python.h").touch()
    assert launch._choose_compile(None, torch.device("cuda"))


@pytest.mark.parametrize("status, expected", [(503, [0, 1, 2, 3]), (404, None)])
def test_the_hub_s_passing_error_loses_no_record(status, expected):
    errors = [HfHubHTTPError("no", response=httpx.Response(status, request=httpx.Request("GET", "http://localhost")))]

    def records():
        for index in range(4):
            if index == 2 and errors:
                raise errors.pop()
            yield index

    if expected:
        assert list(files.resumed(records, "a shard")) == expected
    else:
        with pytest.raises(HfHubHTTPError):
            list(files.resumed(records, "a shard"))


def test_a_folder_that_is_not_shared_is_refused_before_the_first_step(images, tmp_path):
    own = f"import os; os.makedirs(own := '{tmp_path}/' + os.environ['RANK']); os.chdir(own)"
    for process in spawn(ROOT / NANO[0], *NANO[1:], "--data", images, "--output_dir", "run", processes=2, before=own):
        result = process.wait()
        assert result.code == 1 and "Give --output_dir a shared folder" in result.err, result.err
    assert steps_saved(tmp_path / "0/run") == []


COUNT_READS = """
import sys, common.files
def read_tensors(path, original=common.files.read_tensors):
    print("read through", path.name, file=sys.stderr)
    return original(path)
common.files.read_tensors = read_tensors
"""


def test_the_latent_cache_is_read_through_once_by_all_and_again_only_where_it_changed(tmp_path):
    write_vae(tmp_path / "vae")
    np.savez(tmp_path / "data.npz", pictures(1100)[0])
    command = (*NANO, "--data", tmp_path / "data.npz", "--vae", tmp_path / "vae", "--max_steps", 1, "--output_dir")
    options = dict(env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path / "cache")}, before=COUNT_READS)
    first = [
        each.wait().err.count("read through shard") for each in spawn(*command, tmp_path / "a", processes=2, **options)
    ]
    assert first == [2, 1] and "read through shard" not in run(*command, tmp_path / "b", **options).err

    shard = next(tmp_path.glob("cache/latents/*/shard_000001.safetensors"))
    whole, times = shard.read_bytes(), shard.stat()
    shard.write_bytes(whole[:-9] + b"overwrote")
    os.utime(shard, ns=(times.st_atime_ns, times.st_mtime_ns))
    message = run(*command, tmp_path / "c", **options).err
    assert (
        set(re.findall(r"read through shard_(\d+)", message)) == {"000001"} and b"overwrote" not in shard.read_bytes()
    )


SWANLAB = """
import sys, types
config = type("Config", (dict,), {"update": lambda *_, **__: None})()
def Image(image):
    return f"an image of mode {image.mode}"
def init(**_):
    return types.SimpleNamespace(log=lambda values, step: print(step, values, file=sys.stderr), finish=lambda: None)
"""


def test_swanlab_gets_its_previews_as_a_list(images, tmp_path):
    """Accelerate's own tracker, over a stub of the library."""
    put(tmp_path / "site/swanlab.py", SWANLAB.encode())
    installed = f"""
import sys, accelerate.tracking
sys.path.append({str(tmp_path / "site")!r})
accelerate.tracking._available_trackers.append(accelerate.tracking.LoggerType.SWANLAB)
"""
    flags = ("--data", images, "--max_steps", 1, "--sample_every", 1, "--output_dir", tmp_path / "run")
    assert "1 {'samples': ['an image of mode" in run(*NANO, *flags, "--log_with", "swanlab", before=installed).err
