"""Sampling and scoring that are killed go on from what they had finished."""

import numpy as np
import pytest

from helpers import Process, pictures, run, write_folder

# Prints the size of each batch that a function is given, and kills the process at one of its calls.
WATCH = """
import os, sys, common.generate.journal, common.evaluation.features as features, common.generate as generate
common.generate.journal._SECONDS, calls = 0, []
def watched(original):
    def call(first, batch, *rest):
        calls.append(len(batch))
        if len(calls) == {fatal}:
            os.kill(os.getpid(), 9)
        print("batch of", len(batch), file=sys.stderr)
        return original(first, batch, *rest)
    return call
{target} = watched({target})
"""


def work(result):
    return sum(int(line.split("batch of ")[1]) for line in result.err.splitlines() if "batch of " in line)


def kill_and_finish(command, target, fatal, again=(), **options):
    killed = Process(*command, before=WATCH.format(target=target, fatal=fatal), **options).wait()
    assert killed.code == -9, killed.err
    return run(*command, *again, before=WATCH.format(target=target, fatal=0), **options)


@pytest.mark.parametrize("fatal, left", [(2, 10 + 40), (5, 20)], ids=["in the reference", "halfway"])
def test_a_killed_score_does_only_the_rest_and_gives_the_same_figures(teacher, classifier, tmp_path, fatal, left):
    command = ("common.eval_fid", teacher, "--features", classifier, "--num", 40, "--batch_size", 10, "--json")
    finished = kill_and_finish(
        command, "features.Features.measure", fatal, env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path)}
    )
    unbroken = run(*command, env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path / "other")})
    assert work(finished) == left and finished.json == unbroken.json
    assert not list(tmp_path.glob("unfinished/*"))


@pytest.mark.parametrize("out", ["samples.npz", "folder"])
def test_killed_sampling_goes_on_at_any_batch_size_and_process_count(teacher, tmp_path, out):
    def read(path):
        return (
            np.load(path)["arr_0"].tolist()
            if path.is_file()
            else {each.name: each.read_bytes() for each in path.iterdir()}
        )

    command = ("common.sample", teacher, "--num", 20, "--batch_size", 5, "--steps", 2, "--out")
    run(*command, tmp_path / "whole" / out)
    assert work(kill_and_finish((*command, tmp_path / "a" / out), "generate.to_uint8", 3)) == 10
    assert read(tmp_path / "a" / out) == read(tmp_path / "whole" / out)
    assert [path.name for path in (tmp_path / "a").iterdir()] == [out]
    if out != "folder":
        Process(*command, tmp_path / "b.npz", before=WATCH.format(target="generate.to_uint8", fatal=3)).wait()
        assert "Going on" in run(*command, tmp_path / "b.npz", "--batch_size", 3, processes=2).err
        assert np.abs(np.subtract(read(tmp_path / "b.npz"), read(tmp_path / "whole" / out))).max() <= 1


@pytest.mark.parametrize("change", [("--seed", 1), ("--weights", "raw"), ("--labels", 1), ("--strength", 0.3), ()])
def test_samples_of_other_settings_or_inputs_are_not_taken_up(teacher, tmp_path, change):
    originals = write_folder(tmp_path / "originals", pictures(4)[0])
    command = ("common.sample", teacher, "--init_image", originals, "--batch_size", 1, "--out", tmp_path / "a.npz")
    assert Process(*command, before=WATCH.format(target="generate.to_uint8", fatal=3)).wait().code == -9
    if not change:
        write_folder(originals, pictures(4, seed=1)[0])
    assert work(run(*command, *change, before=WATCH.format(target="generate.to_uint8", fatal=0))) == 4
