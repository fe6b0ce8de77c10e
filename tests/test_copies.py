"""A copy of a script is a first-class script, and a checkpoint never chooses what code runs."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

from common.layers import attention

from helpers import CASES, NANO, QUIET, ROOT, assert_identical, config, last, log, put, refused, run, sample

SCRIPT = (ROOT / "train_dit.py").read_text()
TRAP = b"open('ran', 'w')\n"


@pytest.mark.parametrize("index, processes", [(0, 1), (1, 1), (2, 1), (3, 1), (3, 2)])
def test_each_worked_edit_applies_as_printed_trains_samples_scores_and_resumes(
    index, processes, images, classifier, tmp_path
):
    pages = (ROOT / "README.md").read_text() + (ROOT / "docs/experiments.md").read_text()
    diffs = re.findall(r"```diff\n(.*?)```", pages, re.DOTALL)
    assert len(diffs) == 4
    (tmp_path / "my_idea.py").write_text(SCRIPT)
    subprocess.run(
        ["git", "apply"],
        input=diffs[index],
        text=True,
        cwd=tmp_path,
        check=True,
        env={"GIT_CEILING_DIRECTORIES": str(tmp_path.parent), "PATH": "/usr/bin:/bin"},
    )
    flags = (*NANO[1:], "--data", images, "--max_steps", 4)
    run("my_idea.py", *flags, "--stop_at", 2, cwd=tmp_path, processes=processes)
    run("my_idea.py", *flags, cwd=tmp_path, processes=processes)
    run("my_idea.py", *flags, "--output_dir", "unbroken", cwd=tmp_path, processes=processes)
    assert_identical(tmp_path / "runs/my_idea", tmp_path / "unbroken")
    run("train_dit.py", *flags, cwd=tmp_path)
    assert log(tmp_path / "unbroken", "loss") != log(tmp_path / "runs/dit", "loss")

    asked = ("--num", 20, "--steps", 2, "--labels", 0, 1, 2, "--mixed_precision", "no")  # all of the data
    run("common.sample", "runs/my_idea", *asked, "--out", "made.npz", cwd=tmp_path)
    assert (np.load(tmp_path / "made.npz")["arr_0"] != sample("runs/dit", tmp_path, *asked, cwd=tmp_path)).any()
    scoring = ("--features", classifier, "--ref", images, "--json", *asked)
    of_run, of_file = (
        run("common.eval_fid", each, *scoring, cwd=tmp_path, processes=processes).json
        for each in ("runs/my_idea", "made.npz")
    )
    assert of_run["fid"] == pytest.approx(of_file["fid"], rel=1e-5)


def test_attention_has_the_jvp_that_finite_differences_give():
    torch.manual_seed(0)
    inputs, along = (tuple(torch.randn(3, 2, 5, 2, 4, dtype=torch.float64)) for _ in range(2))
    ahead, behind = (attention(*(x + e * dx for x, dx in zip(inputs, along, strict=True))) for e in (1e-6, -1e-6))
    torch.testing.assert_close(torch.func.jvp(attention, inputs, along)[1], (ahead - behind) / 2e-6)


EDITS = {  # a case, and a change to its script's text
    "the views of --match": ("match", "amplified(images, 20), 8", "amplified(images, 20), 2"),
    "the fine-tuning rate": ("fine-tune", 'Config.lr) / 3, "label', 'Config.lr) / 30, "label'),
    "GET's feature loss": ("features", "(features - wanted_features).abs()", "(features - wanted_features).square()"),
    "the patch embedding": ("dit", "return self.linear(patches) +", "return self.linear(patches).tanh() +"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_a_script_alone_changes_its_method(edit, images, teacher, classifier, tmp_path):
    case, old, new = EDITS[edit]
    cases = CASES | {
        "fine-tune": CASES["dit"] + " --init_from {teacher}",
        "features": CASES["get"] + " --loss {classifier}",
    }
    script, *flags = cases[case].format(images=images, teacher=teacher, classifier=classifier).split()
    text = (ROOT / script).read_text()
    assert text.count(old) == 1
    for name, own in (("same", text), ("edited", text.replace(old, new))):
        run(put(tmp_path / f"{name}.py", own.encode()), *flags, *QUIET, "--max_steps", 4, cwd=tmp_path)
    assert log(tmp_path / "runs/same", "loss") != log(tmp_path / "runs/edited", "loss")


def test_a_new_sampler_is_a_function_and_a_line(teacher, tmp_path):
    halves = """def halves_step(now, before, t_next, rng, network):
    middle = (now.t + t_next) / 2
    return now.z + (middle - now.t) * now.v + (t_next - middle) * now.v


FLOW_SAMPLERS = {"halves": Sampler(halves_step),"""
    script = put(tmp_path / "train_dit.py", SCRIPT.replace("FLOW_SAMPLERS = {", halves).encode())
    ours, euler, other = (
        sample(teacher, tmp_path, "--script", script, "--num", 2, "--steps", 3, "--sampler", name)
        for name in ("halves", "euler", "shifted")
    )
    assert np.abs(ours - euler).max() <= 1 < np.abs(ours - other).max()


def test_a_copy_with_dropout_and_a_torch_optimizer_resumes_exactly(images, tmp_path):
    edited = SCRIPT.replace("tokens = block(tokens,", "tokens = block(F.dropout(tokens, 0.3, self.training),")
    edited = edited.replace("make_optimizer_for(trained, cfg)", "torch.optim.NAdam(model.parameters())")
    assert "F.dropout" in edited and "NAdam" in edited
    flags = (put(tmp_path / "my_idea.py", edited.encode()), *NANO[1:], "--data", images, "--max_steps", 6)
    run(*flags, "--output_dir", tmp_path / "a")
    run(*flags, "--output_dir", tmp_path / "b", "--stop_at", 3)
    run(*flags, "--output_dir", tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_an_edited_or_missing_script_prints_the_flag_that_uses_the_saved_copy(images, tmp_path):
    script = put(tmp_path / "my_idea.py", SCRIPT.replace("(2, 32, 2)", "(1, 16, 2)").encode())
    run("my_idea.py", *NANO[1:], "--data", images, "--max_steps", 2, cwd=tmp_path)
    run("train_speedup.py", *QUIET, "--teacher", "runs/my_idea", "--max_steps", 1, "--critic_steps", 1, cwd=tmp_path)
    expected = [sample(f"runs/{name}", tmp_path, "--num", 2, cwd=tmp_path) for name in ("my_idea", "speedup")]
    script.write_text(SCRIPT)
    assert "edited" in refused("common.sample", "runs/my_idea", "--out", "x.png", cwd=tmp_path)
    script.unlink()
    for name, pictures in zip(("my_idea", "speedup"), expected, strict=True):
        saved = re.search(r"--script (\S+)", refused("common.sample", f"runs/{name}", "--out", "x.png", cwd=tmp_path))[
            1
        ]
        assert np.array_equal(sample(f"runs/{name}", tmp_path, "--num", 2, "--script", saved, cwd=tmp_path), pictures)


@pytest.mark.parametrize(
    "name", ["../outside.py", "ABSOLUTE", "link.py", "plain.py", "download/inside.py", "notes.txt"]
)
def test_a_checkpoint_cannot_name_any_other_file_to_run(teacher, tmp_path, name):
    work = tmp_path / "work"
    checkpoint = shutil.copytree(last(teacher), work / "download")
    for path in (tmp_path / "outside.py", checkpoint / "inside.py", work / "notes.txt"):
        put(path, TRAP + b"def load(checkpoint): ...\n")
    put(work / "plain.py", TRAP)
    (work / "link.py").symlink_to(tmp_path / "outside.py")
    name = str(tmp_path / "outside.py") if name == "ABSOLUTE" else name
    (checkpoint / "config.json").write_text(json.dumps(config(checkpoint) | {"script": name}))
    assert name in refused("common.sample", "download", "--out", "x.png", cwd=work)
    assert not (work / "ran").exists()


def test_the_saved_copy_is_not_run_even_from_inside_its_checkpoint(teacher, tmp_path):
    checkpoint = shutil.copytree(last(teacher), tmp_path / "download")
    put(checkpoint / "train_dit.py", TRAP + SCRIPT.encode())
    assert sample(".", tmp_path, "--num", 1, cwd=checkpoint).shape == (1, 8, 8, 1) and not (checkpoint / "ran").exists()


def test_a_hub_id_works_where_a_checkpoint_does(teacher, tmp_path):
    """The Hub's own client resolves the id, from a cache laid out as an upload of the checkpoint would be."""
    repository = tmp_path / "hub/models--someone--dit"
    shutil.copytree(last(teacher), repository / "snapshots" / ("0" * 40))
    put(repository / "refs/main", b"0" * 40)
    cached = f"import huggingface_hub.constants as constants; constants.HF_HUB_CACHE = {str(tmp_path / 'hub')!r}"
    assert np.array_equal(
        sample("someone/dit", tmp_path, "--num", 2, before=cached), sample(teacher, tmp_path, "--num", 2)
    )
    flags = (
        *NANO,
        "--data",
        config(teacher)["data"],
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "run",
        "--init_from",
        "someone/dit",
    )
    assert "Initialised" in run(*flags, before=cached).err
