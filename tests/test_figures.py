"""Figures and tables, against single samples and other programs' readers."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from PIL import Image, ImageSequence

from common import compare
from common.errors import UserError
from common.pretrained import load
from common.rng import Between, Rng
from common.tables import Mean, Table, rounded

from helpers import NANO, ROOT, put, refused, run, sample, write_unet


def cells(picture, side=8):
    """(rows, columns, side, side) of a grid."""
    pixels = np.asarray(picture.convert("RGB"), int)[2:, 2:, 0]
    return pixels.reshape(len(pixels) // (side + 2), side + 2, -1, side + 2)[:, :side, :, :side].swapaxes(1, 2)


def figure(source, out, *flags, **options):
    run("common.sample", *flags, "--out", out, "--mixed_precision", "no", "--threads", 1, source, **options)
    return Image.open(out)


def test_a_class_has_a_column_and_each_setting_a_row(teacher, tmp_path):
    assert cells(figure(teacher, tmp_path / "a.png", "--num", 6)).mean(axis=(0, 2, 3)) == pytest.approx(
        [40, 125, 210], abs=20
    )
    assert cells(figure(teacher, tmp_path / "a.png", "--num", 6, "--columns", 6)).shape[:2] == (1, 6)
    rows = cells(
        figure(
            teacher,
            tmp_path / "a.png",
            "--steps",
            2,
            4,
            "--guidance",
            1,
            3,
            "--scale",
            2,
            "--labels",
            2,
            0,
            "--seed",
            0,
        ),
        16,
    )
    for row, (steps, guidance) in zip(rows, [(2, 1), (2, 3), (4, 1), (4, 3)], strict=True):
        alone = sample(teacher, tmp_path, "--num", 2, "--labels", 2, 0, "--steps", steps, "--guidance", guidance)
        assert np.array_equal(row, alone[..., 0].repeat(2, 1).repeat(2, 2))


@pytest.mark.parametrize("labels", [(0, 2), (0, 1, 2)])
def test_a_grid_of_few_classes_is_about_square_with_one_class_in_each_column(labels, teacher, tmp_path):
    levels = cells(figure(teacher, tmp_path / "a.png", "--labels", *labels, "--num", 36)).mean(axis=(2, 3))
    assert levels.shape == (6, 6)
    assert np.abs(levels - np.resize(np.take([40, 125, 210], labels), 6)).max() < 40


@pytest.mark.parametrize("sampler", ["whitened", "sde"])
def test_a_walk_goes_from_one_seed_s_samples_to_the_next_s(sampler, teacher, tmp_path):
    flags = ("--sampler", sampler, "--steps", 4, "--num", 2)
    strip = cells(figure(teacher, tmp_path / "a.png", *flags, "--interpolate", 5, "--seed", 3, processes=2))
    for frame, seed in ((0, 3), (4, 4)):
        assert np.abs(strip[:, frame] - sample(teacher, tmp_path, *flags, "--seed", seed)[..., 0]).max() <= 1
    distances = np.abs(strip - strip[:, :1]).mean(axis=(0, 2, 3))
    assert (np.diff(distances) > 0).all()


def test_the_noise_between_two_seeds_has_unit_variance():
    assert float(Between(Rng(0, positions=range(100)), 0.5).normal(1000).std()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("suffix", [".gif", ".webp"])
def test_a_trajectory_goes_from_the_one_step_estimate_to_the_sample(suffix, teacher, tmp_path):
    flags = ("--trajectory", "--steps", 4, "--batch_size", 2)
    strip = cells(figure(teacher, tmp_path / "a.png", *flags))
    for frame, steps in ((0, 1), (3, 4)):
        assert np.abs(strip[:, frame] - sample(teacher, tmp_path, "--num", 3, "--steps", steps)[..., 0]).max() <= 1
    for _ in range(2):  # it replaces its own file
        frames = [cells(frame)[0] for frame in ImageSequence.Iterator(figure(teacher, tmp_path / f"a{suffix}", *flags))]
    assert np.array_equal(np.stack(frames, axis=1), strip)


@pytest.mark.parametrize("sampler", ["ddim", "ddpm", "dpm"])
def test_a_unet_has_a_trajectory(sampler, tmp_path):
    write_unet(tmp_path / "unet")
    flags = ("--trajectory", "--steps", 4, "--sampler", sampler, "--num", 1)
    assert cells(figure(tmp_path / "unet", tmp_path / "a.png", *flags)).shape[:2] == (1, 4)


@pytest.mark.parametrize(
    "flags, reason",
    [
        ("--out a.gif", "--interpolate or --trajectory"),
        ("--out a.npz --guidance 1 2", ".png"),
        ("--out a.png --interpolate 1", "at least 2"),
        ("--out a.png --interpolate 100000", "too many"),
        ("--out a.png --scale 100000", "--scale"),
        ("--out a.png --trajectory --steps 1", "several steps"),
    ],
)
def test_a_figure_that_cannot_be_made_is_explained(flags, reason, teacher, tmp_path):
    assert reason in refused("common.sample", teacher, *flags.split(), cwd=tmp_path) and not list(tmp_path.iterdir())


def test_a_figure_s_flags_are_named_where_there_is_no_figure(teacher, tmp_path):
    message = run("common.sample", teacher, "--num", 1, "--scale", 2, "--columns", 2, "--out", tmp_path / "a.npz").err
    assert "--scale is ignored" in message and "--columns is ignored" in message
    assert np.load(tmp_path / "a.npz")["arr_0"].shape == (1, 8, 8, 1)


def test_a_walk_by_ddpm_is_refused(tmp_path):
    write_unet(tmp_path / "unet")
    flags = ("--interpolate", 3, "--sampler", "ddpm", "--out", tmp_path / "a.png")
    assert "--sampler ddim" in refused("common.sample", tmp_path / "unet", *flags)


def test_given_noise_takes_the_seed_s_place(teacher):
    model, noise = load(teacher), Rng(7, "sample", positions=range(70)).normal(1, 8, 8)
    assert np.array_equal(model.images(noise=noise.numpy()), model.images(70, seed=7))
    with pytest.raises(UserError, match="noise"):
        model.images(noise=torch.zeros(2, 8, 8))


NAME = "=a_b|<i>*c*`[d](e)$x^2$\\f&{g}%#~"


def test_a_name_stays_text_in_each_kind_of_table():
    table = Table.of([{"run": NAME, "fid": -1.5, "same": NAME}, {"run": "b", "fid": 2, "same": NAME}], always=())
    page = MarkdownIt().enable(["table", "strikethrough"]).render(table.as_file(".md", "mark"))
    text = NAME.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert f"<td>{text}</td>" in page and f"same {text}." in page
    assert list(csv.reader(table.as_file(".csv", "mark").splitlines()))[1] == [f"'{NAME}", "-1.5", f"'{NAME}", ""]
    row = table.as_file(".tex", "mark").splitlines()[5]
    assert (
        not re.search(r"[\\_^$%#~<>|]", re.sub(r"\\text\w+\{\}|\\[&%$#_{}]| \\\\$", "", row)) and row.count(" & ") == 1
    )


def test_from_two_scripts_to_a_table_and_a_plot(images, classifier, tmp_path):
    put(tmp_path / "mine.py", (ROOT / "train_dit.py").read_text().replace("0.5 * sum(early)", "sum(early)").encode())
    for script in ("train_dit.py", "mine.py"):
        run(script, *NANO[1:], "--data", images, "--max_steps", 3, cwd=tmp_path)
    scoring = ("common.eval_fid", "runs/dit", "runs/mine", "--features", classifier, "--num", 8, "--guidance", 1, 2)
    header, *rows = run(*scoring, cwd=tmp_path).out.split("\n\n")[0].splitlines()
    kept = [json.loads(line) for name in ("dit", "mine") for line in (tmp_path / f"runs/{name}/scores.jsonl").open()]
    assert [row.split()[header.split().index("fid")] for row in rows] == [f"{each['fid']:.5g}" for each in kept]

    command = ("common.compare", "runs/dit", "runs/mine", "--out")
    for _ in range(2):
        shown = run(*command, "table.csv", cwd=tmp_path).out
    assert re.findall(r"^([-+]) .*sum\(early\)", shown, re.MULTILINE) == ["-", "+"]
    rows = list(csv.DictReader((tmp_path / "table.csv").open()))
    assert [(row["script"], float(row["guidance"]), float(row["fid"])) for row in rows] == [
        (script, each["guidance"], each["fid"])
        for script, each in zip(["train_dit.py"] * 2 + ["mine.py"] * 2, kept, strict=True)
    ]
    run(*command, "x.png", "--x", "guidance", "--y", "fid", "recall", cwd=tmp_path)
    assert (np.asarray(Image.open(tmp_path / "x.png").convert("RGB")) == [255, 127, 14]).all(axis=-1).sum() > 500
    assert "grad_norm" in refused(*command, "x.png", "--y", "gradnorm", cwd=tmp_path)
    shutil.copy(ROOT / "README.md", tmp_path)
    assert "was not written by" in refused(*command, "README.md", cwd=tmp_path)


FIDS = np.random.default_rng(0).uniform(10, 30, (2, 3, 2))  # by learning rate, seed and guidance


@pytest.fixture
def ablation(tmp_path):
    """The records of two learning rates on three seeds, each scored at two guidances."""
    folders = []
    for i, seed in np.ndindex(2, 3):
        folders.append(folder := tmp_path / f"runs/{i}_{seed}")
        settings = {"lr": (0.001, 0.002)[i], "seed": seed, "max_steps": 2, "model": "DiT-S/2", "data": f"{tmp_path}/x"}
        put(folder / "config.json", json.dumps(settings).encode())
        how = {"step": 2, "features": f"{tmp_path}/judge", "reference": f"{tmp_path}/photos"}
        records = {
            "log": [{"step": step, "seconds": step + seed, "loss": FIDS[i, seed, 0] / step} for step in (1, 2)],
            "scores": [how | {"guidance": j + 1, "fid": FIDS[i, seed, j], "recall": 0.5} for j in range(2)],
        }
        for name, lines in records.items():
            put(folder / f"{name}.jsonl", "\n".join(map(json.dumps, lines)).encode())
    return folders


def test_a_variant_s_row_has_numpy_s_mean_and_sample_std(ablation, tmp_path):
    def written(name, *runs):
        run("common.compare", *runs, "--mean_over", "seed", "--out", tmp_path / name)
        return (tmp_path / name).read_text("utf-8")

    rows = list(csv.DictReader(written("x.csv", *ablation).splitlines()))
    assert [(row["'--lr"], row["guidance"], row["n"]) for row in rows] == [
        (lr, guidance, "3") for lr in ("0.001", "0.002") for guidance in "12"
    ]
    means, stds = FIDS.mean(axis=1).ravel(), FIDS.std(axis=1, ddof=1).ravel()
    assert [float(row["fid"]) for row in rows] == pytest.approx(means, rel=1e-12)
    assert [float(row["fid_std"]) for row in rows] == pytest.approx(stds, rel=1e-12)

    markdown, tex = written("x.md", *ablation), written("x.tex", *ablation)
    assert f"| 0.001 | 3 | 1 | {means[0]:.1f} ± {stds[0]:.1f} | 0.500 ± 0.000 |" in markdown
    assert "lr & n & guidance & FID & recall" in tex and rf"{means[3]:.1f} $\pm$ {stds[3]:.1f}" in tex
    assert "/" not in markdown + tex and "features judge" in tex

    alone = list(csv.DictReader(written("x.csv", *ablation[:4]).splitlines()))[2]
    assert (alone["n"], float(alone["fid"]), alone["fid_std"]) == ("1", FIDS[1, 0, 0], "")


def test_a_paused_run_and_an_edited_script_are_variants_of_their_own(ablation):
    put(ablation[0] / "log.jsonl", b'{"step": 1, "seconds": 1}')
    for folder in ablation:
        put(folder / "train.py", b"edited" if folder == ablation[-1] else b"original")
    rows = compare.table_rows([compare.History(str(folder)) for folder in ablation], "seed")
    assert [row["n"] for row in rows if row["guidance"] == 1] == [1, 2, 2, 1]


@pytest.mark.parametrize(
    "x, y, across, values",
    [
        ("guidance", "fid", [1, 2], FIDS.swapaxes(1, 2)),
        ("lr", "fid", [0.001, 0.002], FIDS.transpose(2, 0, 1)),
        ("seconds", "loss", [2, 3], FIDS[:, None, :, 0] / [[1], [2]]),
    ],
)
def test_error_bars_are_one_std_about_the_mean(x, y, across, values, ablation):
    """`values` are by line, point and seed."""
    axes = Figure().add_subplot()
    compare._draw(axes, [compare.History(str(folder)) for folder in ablation], x, y, "seed")
    for (line, _, (bars,)), seeds in zip(axes.containers, values, strict=True):
        mean, std = seeds.mean(axis=1), seeds.std(axis=1, ddof=1)
        assert line.get_xydata() == pytest.approx(np.stack([across, mean], axis=1))
        assert np.array(bars.get_segments())[..., 1] == pytest.approx(np.stack([mean - std, mean + std], axis=1))


def test_a_plot_can_be_a_pdf_which_replaces_only_its_own(ablation, tmp_path):
    command = ("common.compare", *ablation, "--x", "lr", "--mean_over", "seed", "--out")
    for _ in range(2):
        run(*command, tmp_path / "x.pdf")
    assert (tmp_path / "x.pdf").read_bytes().startswith(b"%PDF-")
    assert "was not written by" in refused(*command, put(tmp_path / "paper.pdf", b"%PDF-1.4"))


@pytest.mark.parametrize(
    "flags, reason",
    [
        ("--mean_over sed", "They differ in: lr, seed."),
        ("--mean_over model", "do not differ"),
        ("runs/0_0 --mean_over seed", "the same --seed"),
        ("--x model --out x.png", "no numeric flag"),
        ("--x seed --mean_over seed --out x.png", "averages it away"),
        ("--y loss --out x.tex", "They have: fid, recall."),
        ("--out x.svg", ".pdf"),
    ],
)
def test_a_comparison_that_makes_no_sense_is_refused(flags, reason, ablation, tmp_path):
    assert reason in refused("common.compare", *ablation, *flags.split(), cwd=tmp_path)
    assert not list(tmp_path.glob("x.*"))


def test_a_paper_s_digits_and_names():
    assert rounded([2.27, 118.04, None]) == ["2.27", "118.04", None]
    assert rounded([Mean(0.20512, 0.00037), Mean(0.3)]) == ["0.2051 ± 0.0004", "0.3000"]
    assert rounded([0.0, float("inf")]) == ["0.00", "inf"]
    assert list(compare.short_names(["/runs/a/dit", "/runs/b/dit"]).values()) == ["a/dit", "b/dit"]
    row = {"--model": "DiT-S/2", "--data": "/home/me/cats", "data": "sets/dogs", "val_psnr": 1}
    assert compare.for_paper([row]) == [{"model": "DiT-S/2", "training data": "cats", "data": "dogs", "val PSNR": 1}]
