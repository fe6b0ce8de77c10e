"""Every command on the strict device of stand_in.py. That catches a tensor left on the host; it proves no GPU."""

import shutil

import numpy as np
import pytest
from PIL import Image
from torch.utils import backend_registration

from helpers import NANO, Process, log, pictures, run, sample, write_folder

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="torch cannot fake a device"
)
STAND_IN = {"before": "import stand_in\n", "env": {"ACCELERATE_USE_CPU": "false", "CUDA_VISIBLE_DEVICES": ""}}
FORBID_READS = """
import stand_in, common.run
def steps(self, original=common.run.Run.steps):
    reads, sends = [], []
    for step in original(self):
        reads.append(stand_in.counts["reads"])
        assert reads[-1] == reads[0], f"step {step - 1} read from the device"
        sends.append(stand_in.counts["sends"])  # each optimizer is sent its state at its first update, by step 3
        assert step < 4 or sends[-1] == sends[3], f"step {step - 1} waited for a copy to the device"
        yield step
common.run.Run.steps = steps
"""


def test_a_run_follows_the_cpu_s_and_reads_nothing_back_until_it_logs(case, unbroken, tmp_path):
    flags = ("--output_dir", tmp_path, "--stop_at", 7, "--log_every", 0)
    assert "1 x standin" in run(*case, *flags, **STAND_IN | {"before": FORBID_READS}).err
    assert log(tmp_path, "loss") == pytest.approx([np.mean(log(unbroken, "loss")[:7])], rel=1e-4)


@pytest.mark.parametrize("case", ["dit-paper", "conditions", "tae", "speedup", "get"], indirect=True)
def test_a_cpu_run_resumes_there_with_its_reports(case, unbroken, classifier, tmp_path):
    for name in ("run", "cpu"):
        shutil.copytree(unbroken, tmp_path / name)
    reports = ("--sample_every", 1, "--fid_every", 1, "--fid_num", 4, "--features", classifier)
    quick = "import common.generate.sampling as p, dataclasses as d\n"
    quick += "p._quick = lambda g: d.replace(g.defaults, steps=2) if g.samplers else g.defaults\n"
    reports = reports[:2] if case[0] == "train_dit.py" else reports  # which would take all their sampling steps
    options = STAND_IN | {"before": STAND_IN["before"] + quick}
    message = run(*case, "--output_dir", tmp_path / "run", "--max_steps", 11, *reports, **options).err
    assert "Resuming" in message and "1 x standin" in message
    run(*case, "--output_dir", tmp_path / "cpu", "--max_steps", 11, *reports, before=quick)
    for key in ("loss", "fid")[: 1 + ("--fid_every" in reports)]:
        assert log(tmp_path / "run", key)[-1] == pytest.approx(log(tmp_path / "cpu", key)[-1], rel=0.02), key
    there, here = (np.asarray(Image.open(tmp_path / name / "samples/step_0000011.png"), int) for name in ("run", "cpu"))
    assert np.abs(there - here).max() <= 1 < here.std()


@pytest.mark.parametrize(
    "case, flags",
    [("dit", "--sampler sde --guidance 2"), ("dit", "--init_image {}"), ("dit-paper", "--sampler dpm"),
     ("dit-paper", "--sampler ddpm"), ("mri", "")],
    indirect=["case"],
)  # fmt: skip
def test_samples_are_the_cpu_s(case, flags, unbroken, tmp_path):
    flags = ("--num", 2, "--steps", 3, *flags.format(write_folder(tmp_path / "in", pictures(2)[0])).split())
    assert np.abs(sample(unbroken, tmp_path, *flags, **STAND_IN) - sample(unbroken, tmp_path, *flags)).max() <= 1


def test_latents_are_cached_and_scores_are_the_cpu_s(images, autoencoder, classifier, tmp_path):
    fresh = STAND_IN | {"env": STAND_IN["env"] | {"GENERATIVE_SCRIPTS_CACHE": str(tmp_path / "cache")}}
    run(*NANO, "--data", images, "--vae", autoencoder, "--max_steps", 2, "--output_dir", tmp_path / "run", **fresh)
    command = ("common.eval_fid", tmp_path / "run", "--features", classifier, "--num", 8, "--steps", 2, "--json")
    command += ("--mixed_precision", "no")
    assert run(*command, **fresh).json["fid"] == pytest.approx(run(*command).json["fid"], rel=1e-2)


def test_a_device_that_we_do_not_know_gets_bf16_and_its_own_compiler(images, tmp_path):
    """It registers a backend of its name, as TorchTPU does. Dynamo cannot trace the stand-in, so that is not run."""
    compiler = """
import sys, torch._dynamo
torch._dynamo.register_backend(lambda graph, _: graph, "standin")
torch.compile = lambda function, dynamic, backend: print("compiled by", backend, file=sys.stderr) or function
"""
    flags = ("--data", images, "--max_steps", 2, "--mixed_precision", "auto", "--output_dir", tmp_path)
    message = run(*NANO, *flags, **STAND_IN | {"before": STAND_IN["before"] + compiler}).err
    assert "1 x standin, mixed precision bf16" in message and "compiled by standin" in message
    assert np.isfinite(log(tmp_path, "loss")).all()


@pytest.mark.parametrize(
    "mistake, words", [("+ torch.ones(2)", "host tensor"), (".double()", "float64"), (".sum().item()", "read from")]
)
def test_the_stand_in_notices(mistake, words, images, tmp_path):
    hook = f"import torch; common.run.Run.log = lambda *_, **__: torch.ones(2).to(stand_in.DEVICE){mistake}"
    flags = ("--data", images, "--output_dir", tmp_path, "--max_steps", 2)
    result = Process(*NANO, *flags, **STAND_IN | {"before": FORBID_READS + hook}).wait()
    assert result.code == 1 and words in result.err
