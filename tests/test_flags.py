"""A typed flag changes what a run leaves behind, or is named as ignored, or is refused."""

import dataclasses
import importlib
import re
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
from safetensors.torch import load_file

from common.config import LAUNCH, parse
from common.config.help import RECORDS, _choices

from helpers import (
    NANO,
    ROOT,
    Process,
    assert_identical,
    config,
    last,
    log,
    pictures,
    put,
    refused,
    run,
    write_folder,
    write_unet,
)

# Beside those of the launch: a limit on damage, which sound data never meets, and where a copy of the log goes.
EXEMPT = LAUNCH | {"gradient_checkpointing", "max_skipped", "log_with"}
BASES = {
    "train_dit": "--model DiT-2x16x2 --data {data}",
    "train_tae": "--model tae_nano --data {data}",
    "train_get": "--model GET-Nano --teacher {teacher} --num_pairs 12 --teacher_steps 1",
    "train_speedup": "--teacher {teacher} --nfe 1",
}
SHORT = "--threads 1 --mixed_precision no --batch_size 2 --max_steps 4 --warmup_steps 1 --sample_every 0 --save_every 1"
VALUES = dict(  # where any other value of the type would not do
    data="{other}", val_data="{other}", fid_ref="{other}", condition_data="{data}", teacher="{unet}", student="{get}",
    pairs="{pairs}", init_from="{base}", vae="{autoencoder}", text_encoder="{encoder}", metadata="{table}",
    align="{classifier}", match="{classifier}", perceptual="{classifier}", features="{classifier}",
    resolution="4", tracks="1-2", guidance_interval="0.2 0.6", first_shape="1 16 16", value_range="0 100", channels="3",
    seed="5", keep="1", keep_every="1", save_every="3", log_every="1", eval_every="1", sample_every="2", epochs="1",
    fid_every="2 --features {classifier} --fid_num 4", max_grad_norm="0.001", ema_decay="0.001", min_lr="1e-4",
    lr="1e-3", sampler_lr="1e-4", weight_decay="0.5", momentum="0.3", beta1="0.3", beta2="0.3", label_dropout="0.9",
    augment="0.5", dropout="0.5", head_width="4", tokens="4", nfe="2", num_pairs="14",
    sampler="sde", warm_again="1 0", branch_from="{base}", norm_eps="0.1", eta="0.3", correction="0.3",
    max_internal_guidance="1.1",
)  # fmt: skip
OWN = {
    "train_dit": {"model": "DiT-Nano"},
    "train_tae": {"model": "tae_mini"},
    "train_get": {"model": "ViT-Mini", "loss": "l2"},
}


def flags():
    for script in BASES:
        for field in dataclasses.fields(importlib.import_module(script).Config):
            if field.name not in EXEMPT:
                yield pytest.param(script, field, id=f"{script}-{field.name}")


def another_value(script, field, now):
    if given := (VALUES | OWN.get(script, {})).get(field.name):
        return f"--{field.name} {given}"
    if "bool" in str(field.type):
        return f"--{'no_' * bool(now)}{field.name}"
    if choices := [each for each in _choices(field.type) if each not in (now, "auto")]:
        return f"--{field.name} {choices[0]}"
    return f"--{field.name} {'x' if str in (field.type, *get_args(field.type)) else (now or 1) + 1}"


TELL = """
import atexit, sys, torch, common.pretrained, common.run
def close(self, original=common.run.Run._close):
    original(self)
    loaded = common.pretrained.load(self.folder)
    guided = {"guidance": 3} if loaded.model.defaults.guidance else {}
    steps = {"steps": 3} if loaded.model.samplers else {}
    print("made", loaded.model.defaults, hash(tuple(loaded.images(2, **guided, **steps)[1].tobytes())))
common.run.Run._close = close
"""


def outcome(command, folder, flag=None):
    """What a user could notice, apart from the record of the settings; or None if `flag` was refused or named."""
    result = Process(*command.split(), "--output_dir", folder, before=TELL).wait()
    if result.code:
        assert result.code == 1 and "error: " in result.err and "Traceback" not in result.err, result.err
        return None
    if f"--{flag} is ignored" in result.err:
        return None
    weights = {name: value.numpy().tobytes() for name, value in load_file(last(folder) / "ema.safetensors").items()}
    files = sorted(str(path.relative_to(folder)) for path in folder.glob("*/*"))
    lines = [{k: v for k, v in line.items() if "second" not in k and "memory" not in k} for line in log(folder)]
    return weights, files, lines, re.search("made .*", result.out)[0], config(last(folder))["state"]["kept"]


@pytest.fixture(scope="module")
def paths(tmp_path_factory, teacher, classifier, autoencoder, captioned):
    folder = tmp_path_factory.mktemp("flags")
    write_unet(folder / "unet")
    get = ("train_get.py", *BASES["train_get"].format(teacher=teacher).split(), *SHORT.split())
    run(*get, "--seed", 3, "--pairs", folder / "pairs", "--output_dir", folder / "get")
    images, labels = pictures(12)
    rows = "".join(f"{label}/{index:04d}.png,{index % 2}\n" for index, label in enumerate(labels))
    return dict(
        data=write_folder(folder / "data", np.tile(images, (1, 1, 2, 1)), labels), teacher=teacher,
        unet=folder / "unet",
        other=write_folder(folder / "other", *pictures(12, seed=1)), get=folder / "get", pairs=folder / "pairs",
        table=put(folder / "table.csv", f"file_name,label\n{rows}".encode()), classifier=classifier,
        autoencoder=autoencoder, encoder=captioned / "encoder", folder=folder,
    )  # fmt: skip


@pytest.fixture(scope="module")
def base(paths):
    done = {}

    def of(script):
        command = f"{script}.py {SHORT} {BASES[script].format(**paths)}" + " --resolution 8" * (
            "{data}" in BASES[script]
        )
        if script not in done:
            done[script] = outcome(command, paths["folder"] / script)
            assert done[script] and outcome(command, paths["folder"] / f"{script}_again") == done[script]
        return command, done[script]

    return of


@pytest.mark.parametrize("script, field", list(flags()))
def test_a_typed_flag_changes_the_result_or_is_named(script, field, base, paths, tmp_path):
    command, usual = base(script)
    typed = another_value(script, field, config(paths["folder"] / script)[field.name])
    typed = typed.format(**paths, base=paths["folder"] / script)
    assert outcome(f"{command} {typed}", tmp_path / "run", field.name) != usual, typed


def test_a_base_file_can_be_varied_and_each_idle_flag_gets_one_line(images, tmp_path):
    base = put(tmp_path / "base.yaml", b"adamw_factor: 0.5\nema_decay: 0.99\nlr_period: 7\nmax_steps: 9\n")
    flags = (*NANO, "--data", images, "--optimizer", "adamw", "--epochs", 0.4, "--output_dir")
    message = run(*flags, tmp_path / "a", "--config", base).err
    assert sorted(re.findall(r"--(\w+) is ignored", message)) == ["adamw_factor", "ema_decay", "lr_period"]
    run(*flags, tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert "--max_steps" in refused(*flags, tmp_path / "c", "--steps", 5)


@pytest.mark.parametrize("script", BASES)
def test_a_bare_command_gets_the_dataclass_s_defaults(script, tmp_path, monkeypatch):
    module = importlib.import_module(script)
    monkeypatch.chdir(tmp_path)
    cfg = parse(module.Config, module.RECIPES, module.preset, words=[])
    assert cfg == module.Config(output_dir=cfg.output_dir)


@pytest.mark.parametrize("script", BASES)
def test_help_begins_with_a_first_run_s_flags_and_has_all_but_the_records(script):
    shown = re.findall(r"^  --(\w+)", run(f"{script}.py", "--help").out, re.MULTILINE)
    names = {field.name for field in dataclasses.fields(importlib.import_module(script).Config)}
    assert shown[0] in ("data", "teacher") and sorted(shown) == sorted(names - set(RECORDS))


def test_the_package_lists_every_command():
    listing = subprocess.run([sys.executable, "-m", "common"], cwd=ROOT, capture_output=True, text=True).stdout
    commands = [path for path in ROOT.glob("common/**/*.py") if "@backend.command" in path.read_text()]
    assert sorted(re.findall(r"common\.(\w+)\n", listing)) == sorted(
        path.parent.name if path.stem == "__main__" else path.stem for path in commands
    )
