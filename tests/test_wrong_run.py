"""Ordinary mistakes: a command never continues another run than its own, nor writes over what was kept."""

import json
import shutil
import time

import pytest
import torch
from markdown_it import MarkdownIt

from common.data.pairs import open_pairs

from helpers import (
    NANO,
    QUIET,
    ROOT,
    assert_identical,
    config,
    encoded,
    last,
    log,
    pictures,
    put,
    refused,
    run,
    sample,
    snapshot,
    steps_saved,
    tensors,
    untouched,
    write_folder,
    write_idx,
)  # fmt: skip

TAE = ("train_tae.py", "--model", "tae_nano", *QUIET)
GET = ("train_get.py", "--model", "GET-Nano", *QUIET, "--teacher_steps", 1)
SCRIPT = (ROOT / "train_dit.py").read_text()


@pytest.fixture(scope="module")
def command(images):
    return (*NANO, "--data", images, "--max_steps", 4, "--save_every", 1, "--keep", 1, "--keep_every", 3)


@pytest.fixture(scope="module")
def original(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(*command, "--output_dir", folder)
    return folder


@pytest.fixture
def finished(original, tmp_path):
    """A run with checkpoints 3 and 4."""
    return shutil.copytree(original, tmp_path / "run")


def copy_of_script(folder, *edits):
    text = SCRIPT
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return put(folder / "my_idea.py", text.encode())


# ------------------------------------------------------------------------------------------------------ another run


def test_other_data_of_the_same_shape_is_refused_even_at_the_same_path(tmp_path):
    data = write_folder(tmp_path / "data", pictures(20)[0])
    flags = (*TAE, "--eval_every", 0, "--max_steps", 9)
    run(*flags, "--data", data, "--output_dir", tmp_path / "run", "--stop_at", 1)
    moved = data.rename(tmp_path / "moved")
    write_folder(data, pictures(20, seed=1)[0])
    message = untouched(tmp_path / "run", *flags, "--data", data)
    assert "--data" in message and "--init_from" in message

    for index, image in enumerate(pictures(50, seed=2)[0]):
        put(moved / f"00{index % 20:02d}_{index}.png", encoded(image))
    assert "20 samples to 70" in untouched(tmp_path / "run", *flags, "--data", moved)
    message = run(*flags, "--data", moved, "--output_dir", tmp_path / "run", "--stop_at", 2, "--new_data").err
    assert "Changed: --data" in message and "20 samples to 70" in message


def test_a_released_run_refuses_other_data_and_another_teacher_too(tmp_path):
    work = shutil.copytree(ROOT / "tests/releases/fbf1690/stored", tmp_path / "work")
    stored = config(last(work / "dit"))
    stored["space"]["source"]["data"] = str(work / "images")
    (last(work / "dit") / "config.json").write_text(json.dumps(stored))
    other = write_idx(tmp_path / "other", *pictures(20, seed=5))
    for name in ("dit", "get"):
        put(work / name / ".lock", b"")  # as the release left it
    assert "add --new_data" in untouched(work / "dit", "train_dit.py", "--data", other, "--stop_at", 25)
    flags = ("--teacher", "dit", "--pairs", "new", "--stop_at", 25)
    assert "what --teacher holds" in untouched(work / "get", "train_get.py", *flags, cwd=work)


def test_another_init_from_is_refused_and_the_same_one_may_move(images, teacher, original, tmp_path):
    flags = (*NANO, "--data", images, "--max_steps", 9, "--stop_at", 2)
    run(*flags, "--output_dir", tmp_path / "run", "--init_from", teacher, "--stop_at", 1)
    assert "--init_from" in untouched(tmp_path / "run", *flags, "--init_from", original)
    run(*flags, "--output_dir", tmp_path / "run", "--init_from", shutil.copytree(last(teacher), tmp_path / "moved"))
    assert steps_saved(tmp_path / "run") == [1, 2]


def test_get_refuses_another_teacher_before_it_makes_pairs(teacher, original, tmp_path):
    flags = (*GET, "--num_pairs", 20, "--max_steps", 9)
    run(*flags, "--teacher", teacher, "--output_dir", tmp_path / "run", "--stop_at", 1)
    message = untouched(tmp_path / "run", *flags, "--teacher", original, "--pairs", tmp_path / "new")
    assert "--teacher" in message and not (tmp_path / "new").exists()


def test_a_finished_run_refuses_what_would_have_no_effect_and_is_left_alone_by_its_own_command(command, finished):
    message = untouched(finished, *command, "--lr", 0.5, "--seed", 1)
    assert all(flag in message for flag in ("--lr", "--seed", "--output_dir"))
    before = snapshot(finished)
    run(*command, "--output_dir", finished, "--num_workers", 1)
    assert snapshot(finished) == before
    message = run(*command, "--output_dir", finished, "--lr", 0.5, "--seed", 1, "--max_steps", 5).err
    assert (
        "Changed: --lr" in message and "Changed: --seed" in message and config(last(finished))["settings"]["seed"] == 1
    )


# ---------------------------------------------------------------------------------------------------- what was kept


def test_final_and_kept_checkpoints_outlive_the_settings_that_kept_them(command, finished):
    before = {path: each for path, each in snapshot(finished / "checkpoints").items() if path.parent.name != "best"}
    run(*command, "--output_dir", finished, "--max_steps", 8, "--keep_every", 0)
    assert steps_saved(finished) == [3, 4, 8] and before.items() <= snapshot(finished / "checkpoints").items()


def test_a_run_of_which_only_best_is_left_goes_on_from_it_and_keeps_it(images, tmp_path):
    flags = (*TAE, "--data", images, "--max_steps", 8, "--eval_every", 2, "--save_every", 1, "--keep", 1)
    run(*flags, "--output_dir", tmp_path / "unbroken")
    run(*flags, "--output_dir", tmp_path / "run", "--stop_at", 4)
    shutil.rmtree(last(tmp_path / "run"))
    best = tensors(tmp_path / "run/checkpoints/best")
    assert sample(tmp_path / "run", tmp_path, "--num", 1).shape == (1, 8, 8, 1)
    assert "Resuming" in run(*flags, "--output_dir", tmp_path / "run").err
    kept = tensors(tmp_path / "run/checkpoints/step_0000004")
    assert all(torch.equal(best[key], kept[key]) for key in best)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_best_gives_way_only_to_a_better_score_by_the_same_measure(images, classifier, tmp_path):
    flags = (*TAE, "--data", images, "--output_dir", tmp_path, "--max_steps", 9, "--eval_every", 2, "--keep", 0)
    run(*flags, "--stop_at", 6)
    for step in (4, 6):  # the user winds the run back
        shutil.rmtree(tmp_path / f"checkpoints/step_000000{step}")
    run(*flags, "--stop_at", 4)
    assert config(tmp_path / "checkpoints/best")["step"] == 6
    run(*flags, "--stop_at", 5, "--fid_every", 5, "--fid_num", 4, "--features", classifier)
    assert [config(tmp_path / "checkpoints" / name)["step"] for name in ("best", "best_step_0000006")] == [5, 6]


# ------------------------------------------------------------------------------------------------------- the folder


@pytest.mark.parametrize("words", ["train_dit.py --output_dir gs://b/x", "train_get.py --pairs s3://b/x"])
def test_a_url_to_write_to_is_refused_with_advice_to_mount_it(words, teacher, tmp_path):
    source = ("--teacher", teacher, "--num_pairs", 20) if "get" in words else ()
    assert "Mount" in refused(*words.split(), *QUIET, *source, "--max_steps", 1, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_quoted_tilde_is_the_home_folder_also_for_a_resume(command, tmp_path):
    options = dict(cwd=tmp_path, env={"HOME": str(tmp_path / "home")})
    run(*command, "--output_dir", "~/x", "--stop_at", 1, **options)
    run("train_dit.py", "--output_dir", "~/x", "--stop_at", 2, **options)
    assert steps_saved(tmp_path / "home/x") == [2] and not (tmp_path / "~").exists()


@pytest.mark.parametrize("names", [("config.json", "checkpoints/last.ckpt"), ("log.jsonl",)])
def test_another_tool_s_folder_is_refused(command, tmp_path, names):
    for name in names:
        put(tmp_path / name, b'{"lr": 1}')
    assert "--output_dir" in untouched(tmp_path, *command)


# ----------------------------------------------------------------------------------------------- copies of a script


def test_one_optimizer_for_two_modules_with_like_names_resumes_exactly(images, tmp_path):
    twin = "twin = make_model(cfg, data, device)\n    optimizer = make_optimizer_for(nn.ModuleList([model, twin]), cfg)"
    loss = "loss = process.loss(batch, rng, **training)"
    script = copy_of_script(
        tmp_path,
        ("optimizer = make_optimizer_for(trained, cfg)", twin),
        ("ema=ema,", "ema=ema, twin=twin,"),
        (loss, f"{loss} + Flow(twin, cfg, space).loss(batch, rng)"),
    )
    flags = (script, *NANO[1:], "--data", images, "--max_steps", 6, "--output_dir")
    run(*flags, tmp_path / "a")
    run(*flags, tmp_path / "b", "--stop_at", 3)
    run(*flags, tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_a_second_call_for_microbatches_gives_the_same_ones_and_other_data_its_own(images, tmp_path):
    other = write_idx(tmp_path / "other", 255 * (pictures(9)[0] % 2), pictures(9)[1])
    checks = f"""
        second = second if step > 1 else open_data(DataConfig(data={str(other)!r}))
        first, again, binary = (next(run.microbatches(each))[0].x for each in (data, data, second))
        assert first.equal(again) and first.std() > 0 and (binary.abs() == 1).all()
        run.update("""
    script = copy_of_script(tmp_path, ("\n        run.update(", checks))
    for name, file in (("copy", script), ("plain", put(tmp_path / "plain.py", SCRIPT.encode()))):
        run(file, *NANO[1:], "--data", images, "--max_steps", 6, "--output_dir", tmp_path / name)
    assert_identical(tmp_path / "copy", tmp_path / "plain")


def test_muon_names_the_lists_that_it_takes_and_can_be_told_to_leave_one(capsys):
    from common.config import RunConfig
    from common.optim import make_optimizer

    model = torch.nn.ModuleDict({name: torch.nn.ModuleList([torch.nn.Linear(2, 2)]) for name in ("blocks", "heads")})
    make_optimizer(model, RunConfig())
    assert "blocks, heads" in capsys.readouterr().err
    groups = make_optimizer(model, RunConfig(), adamw=[model["heads"]]).param_groups
    assert [id(p) for group in groups if group["muon"] for p in group["params"]] == [id(model["blocks"][0].weight)]


def test_init_from_takes_the_model_from_the_checkpoint_and_says_what_starts_afresh(images, tmp_path):
    edits = [("ema=ema,", "ema=ema, critic=nn.Linear(2, 2),")]
    line = "        self.head_width = width // heads\n"
    edits += [(line, line + "        self.extra = nn.Linear(2, 2)\n")]
    start, flags = ROOT / "tests/releases/fbf1690/stored/dit", (*QUIET, "--data", images, "--max_steps", 1, "--lr", 0)
    message = run(copy_of_script(tmp_path, *edits), *flags, "--init_from", start, "--output_dir", tmp_path / "a").err
    assert "Reset: extra.bias, extra.weight." in message and "no critic, which starts afresh" in message
    message = run("train_dit.py", *flags, "--init_from", tmp_path / "a", "--output_dir", tmp_path / "b").err
    old, new = tensors(start), tensors(tmp_path / "b")
    assert "Left out: extra.bias" in message and all(torch.equal(old[key], new[key]) for key in old if "ema/" in key)


# ------------------------------------------------------------------------------------------------------------ pairs


def test_a_mistyped_number_of_pairs_can_be_taken_back(teacher, tmp_path):
    flags = (*GET, "--teacher", teacher, "--max_steps", 1, "--output_dir", tmp_path / "run", "--pairs", tmp_path / "p")
    interrupt = """
import os
def replace(old, new, replace=os.replace):
    replace(old, new)
    if "shard_000001" in str(new):
        os._exit(0)
os.replace = replace
"""
    run(*flags, "--num_pairs", 6_000_000, before=interrupt)
    run(*flags, "--num_pairs", 600)
    assert sum(part.size for part in open_pairs(tmp_path / "p", None)) == 600


def test_a_pair_is_held_out_at_every_count_or_at_none(teacher, tmp_path):
    def noises(count=None):
        parts = open_pairs(shutil.copytree(tmp_path / "pairs", tmp_path / str(time.monotonic_ns())), count)
        return [{float(noise.sum()) for noise in part.head(999).context} for part in parts]

    flags = (*GET, "--teacher", teacher, "--output_dir", tmp_path)
    run(*flags, "--num_pairs", 50, "--max_steps", 1)
    first = noises()
    run(*flags, "--num_pairs", 200, "--max_steps", 2)
    (trained, held), fewer = noises(), noises(25)
    assert (len(trained), len(held)) == (180, 20) and not trained & held
    assert all(part[0] <= trained and part[1] <= held for part in (first, fewer))


def test_a_released_folder_of_pairs_keeps_its_held_out_ones_when_it_grows(tmp_path):
    work = shutil.copytree(ROOT / "tests/releases/fbf1690/stored", tmp_path / "work")
    before = open_pairs(work / "get/pairs", None)[1].head(99).context
    run("train_get.py", "--output_dir", "get", "--num_pairs", 100, "--stop_at", 24, cwd=work)
    training, held_out = open_pairs(work / "get/pairs", None)
    assert torch.equal(held_out.head(99).context, before) and training.size == 100 - len(before)


# --------------------------------------------------------------------------------------------------------- messages


@pytest.mark.parametrize(
    "edit, named",
    [
        (lambda stored: stored["settings"].update(lr="1e-3"), "'lr'"),
        (lambda stored: stored["settings"].update(lr_schedule="cosin"), "'lr_schedule'"),
        (lambda stored: stored.pop("files"), "'files'"),
        (lambda stored: stored["space"].update(classes=3), "'classes'"),
    ],
    ids=["type", "choice", "key", "space"],
)
def test_a_hand_edited_config_is_named_with_its_key(finished, tmp_path, edit, named):
    for other in ("step_0000003", "best"):  # to which a resume would fall back
        shutil.rmtree(finished / "checkpoints" / other)
    edit(stored := config(last(finished)))
    (last(finished) / "config.json").write_text(json.dumps(stored))
    resumed = untouched(finished, "train_dit.py", "--max_steps", 5)
    for message in (resumed, refused("common.sample", finished, "--out", tmp_path / "x.png")):
        assert "config.json" in message and named in message and "edited" in message


def test_a_huge_seed_is_refused(command, tmp_path):
    assert "--seed" in refused(*command, "--output_dir", tmp_path, "--seed", 10**30)


def test_a_teacher_without_samplers_is_told_to_name_one(images, tmp_path):
    script = copy_of_script(tmp_path, ("self.samplers[0] if", "'euler' if"), ("self.samplers = tuple(", "tuple("))
    run(script, *NANO[1:], "--data", images, "--max_steps", 1, cwd=tmp_path)
    for student in ("train_get.py", "train_speedup.py"):
        assert "`samplers`" in refused(student, "--teacher", "runs/my_idea", cwd=tmp_path)


def test_a_flag_stays_text_in_the_model_card(tmp_path):
    name = "<b>a | [b](c) `<i>` \\|*d*\n```\n# e"
    data = write_folder(tmp_path / "data", pictures(4)[0])
    rows = (json.dumps({"file_name": f"{index:04d}.png", name: index % 2}) for index in range(4))
    put(data / "metadata.jsonl", "\n".join(rows).encode())
    run(*NANO, "--data", data, "--label_column", name, "--max_steps", 1, "--output_dir", "run", cwd=tmp_path)
    page = MarkdownIt().enable("table").render((last(tmp_path / "run") / "README.md").read_text())
    assert not [tag for tag in ("<b>", "<i>", "<a ", "<em>", "<h1>e") if tag in page]
    assert page.count("&lt;b&gt;a | [b](c) `&lt;i&gt;` \\|*d*") == 2 and log(tmp_path / "run", "step") == [1]
