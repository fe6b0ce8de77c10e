"""What may be published holds no secret, path, training image or caption, and no message holds a secret."""

import contextlib
import functools
import http.server
import json
import shutil
import threading
import zipfile

import pytest

from common.errors import redact

from helpers import (
    NANO,
    QUIET,
    ROOT,
    Process,
    config,
    last,
    pictures,
    put,
    refused,
    run,
    sample,
    write_folder,
    write_shard,
    write_text_encoder,
    write_unet,
    write_vae,
)

SECRETS, FOLDER, CAPTION = ("pa55w0rd", "t0k3n"), "marked_folder", "square square light"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:{SECRETS[0]}@127.0.0.1:{server.server_port}/s.tar?token={SECRETS[1]}"
        server.shutdown()


def texts(*paths):
    """The bytes of each file at or below these paths, and of each member of a zip."""
    for file in (file for path in paths for file in (path, *path.rglob("*")) if file.is_file()):
        yield file, file.read_bytes()
        if file.suffix in (".pt2", ".npz"):
            with zipfile.ZipFile(file) as archive:
                yield from ((file / name, archive.read(name)) for name in archive.namelist())


def found(words, *paths):
    return [(str(file), word) for file, content in texts(*paths) for word in words if str(word).encode() in content]


def test_nothing_that_may_be_published_holds_a_secret_a_path_a_picture_or_a_caption(tmp_path):
    home, (images, labels), said = tmp_path / FOLDER, pictures(12), []
    write_shard(home / "served/s.tar", images, labels)
    write_folder(home / "photos", images), write_folder(home / "small", images[:, ::2, ::2])
    for index in range(12):
        put(home / f"photos/{index:04d}.txt", CAPTION.encode())
    write_text_encoder(home / "encoder"), write_vae(home / "vae"), write_unet(home / "unet")
    for file in ("encoder/config.json", "encoder/tokenizer_config.json", "vae/config.json", "unet/unet/config.json"):
        noted = json.loads((home / file).read_text()) | {"_name_or_path": str(home / file)}
        (home / file).write_text(json.dumps(noted))

    def do(*command):
        result = run(*command, cwd=tmp_path)
        said.append(result.out + result.err)

    photos, dit, sid = f"{FOLDER}/photos", NANO[:3], ("train_speedup.py", "--nfe", 1)  # a relative path is a path too
    scoring = ("--features", home / "judge", "--fid_every", 2, "--fid_num", 4)
    with serving(home / "served") as url:
        runs = {
            "judge": ("examples/train_classifier.py", "--data", url),
            "dit": (*dit, f"--data={url}", *scoring, "--fid_ref", url, "--log_with", "tensorboard", "wandb"),
            "tae": ("train_tae.py", "--model", "tae_nano", "--data", photos, "--val_data", home / "small"),
            "latent": (*dit, "--data", photos, "--vae", home / "tae", "--align", home / "judge"),
            "paper": (*dit, "--data", photos, "--vae", home / "vae", "--recipe", "paper"),
            "captions": (*dit, "--data", photos, "--text_encoder", home / "encoder"),
            "partners": (*dit, "--data", photos, "--condition_data", f"{FOLDER}/small"),
            "lora": ("train_dit.py", "--init_from", home / "latent", "--data", photos, "--lora", 2),
            "sid": (*sid, "--teacher", home / "captions"),
            "of_unet": (*sid, "--teacher", home / "unet"),
            "match": (*sid, "--teacher", home / "dit", "--match", home / "judge", "--data", url),
            "get": ("train_get.py", "--model", "GET-Nano", "--teacher", home / "latent", "--num_pairs", 20),
            "second": (*sid, "--teacher", home / "latent", "--student", home / "get"),
        }
        for name, command in runs.items():
            do(*command, *QUIET, "--max_steps", 2, "--sample_every", 2, "--output_dir", home / name)
        out = tmp_path / "out"
        do("common.eval_fid", home / "dit", "--ref", url, "--num", 4, *scoring[:2], "--save_ref", out / "ref.npz")
        do("common.inspect", url)
    do("common.compare", home / "dit", home / "match")
    do("common.sample", home / "dit", "--num", 2, "--out", out / "samples.npz")
    do("common.convert", home / "paper", out / "pipeline"), do("common.convert", out / "pipeline", out / "back")
    do("common.convert", home / "lora", out / "merged")
    (
        do("common.export", home / "dit", "--out", out / "x.pt2"),
        do("common.export", home / "get", "--out", out / "x.onnx"),
    )

    published = [out, *(home / name / "checkpoints" for name in runs)]
    assert found([*SECRETS, FOLDER, CAPTION, tmp_path, ROOT, "site-packages", "127.0.0.1"], *published) == []
    assert found(SECRETS, tmp_path) == [] and not [text for text in said for word in SECRETS if word in text]
    assert found([FOLDER], home / "dit/paths.json")  # so the search does find things
    with_grid = {name for name in runs if (last(home / name) / "samples.png").exists()}
    assert with_grid == runs.keys() - {"judge", "tae", "captions", "partners", "sid"}  # those show the data


def test_a_resume_asks_for_a_secret_again_and_no_mistake_prints_it(tmp_path):
    write_shard(tmp_path / "served/s.tar", *pictures(12))
    flags = (*NANO, "--max_steps", 3, "--output_dir", tmp_path / "run")
    with serving(tmp_path / "served") as url:
        run(*flags, "--data", url, "--stop_at", 1)
        assert "Type --data again" in refused(*flags)
        assert "Changed" not in run(*flags, "--data", url.replace(SECRETS[1], "renewed")).err
        mistakes = [("--data", url.replace("s.tar", "typo.tar")), ("--dta", url), ("--lr", url), ("--output_dir", url)]
        mistakes += [("--init_from", url), ("--data", url.replace("http", "typo")), ("--config", url)]
        for mistake in mistakes:
            result = Process(*flags, "--output_dir", tmp_path / "new", *mistake).wait()
            assert result.code and result.err and not [word for word in SECRETS if word in result.err], result.err
    assert "--ref" in refused("common.eval_fid", tmp_path / "run")


@pytest.mark.parametrize(
    "text, shown",
    [
        ("at https://a:b@c/d.tar?sig=x&y=1.", "at https://***@c/d.tar?***."),
        ("'http://a:p@s/s@c/d?q=it's'", "'http://***@c/d?***'"),
        ("s3://KEY@bucket/a", "s3://***@bucket/a"),
        ("hf://datasets/a/b@main/x.tar, http://c:80/a@b", "hf://datasets/a/b@main/x.tar, http://c:80/a@b"),
    ],
)
def test_only_the_secret_parts_of_a_url_are_hidden(text, shown):
    assert redact(text) == redact(shown) == shown


def test_a_run_knows_where_its_data_is_and_a_checkpoint_taken_out_of_it_asks(images, classifier, tmp_path):
    run(*NANO, "--data", images, "--max_steps", 2, "--stop_at", 1, "--output_dir", tmp_path / "run")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert "Changed: --data" not in run("train_dit.py", "--output_dir", moved).err
    scoring = ("--features", classifier, "--num", 4, "--steps", 2, "--json")
    expected, alone = run("common.eval_fid", moved, *scoring).json, shutil.copytree(last(moved), tmp_path / "a/b/c")
    assert "--ref" in refused("common.eval_fid", alone, *scoring) and len(sample(alone, tmp_path, "--num", 1)) == 1
    assert run("common.eval_fid", alone, *scoring, "--ref", images).json["fid"] == expected["fid"]
    again = ("train_dit.py", "--config", alone, "--output_dir", tmp_path / "again")
    assert "Type --data again" in refused(*again)
    run(*again, "--data", images)
    assert config(tmp_path / "again")["model"] == "DiT-Nano"


def test_a_path_that_looks_like_a_hub_id_stays_hidden_from_another_folder_and_after_it_is_gone(tmp_path):
    home, away = tmp_path / "home", tmp_path / "away"
    write_folder(home / f"{FOLDER}/photos", pictures(6)[0]), away.mkdir()
    flags = (*NANO, "--data", f"{FOLDER}/photos", "--val_data", "none", "--max_steps", 2, "--output_dir")
    run(*flags, f"{FOLDER}/base", cwd=home)
    tuning = (*NANO, "--init_from", f"{FOLDER}/base", "--data", home / FOLDER / "photos", "--max_steps", 2)
    run(*tuning, "--stop_at", 1, "--output_dir", "tuned", cwd=home)
    run("train_dit.py", "--output_dir", home / "tuned", cwd=away)
    student = ("--teacher", home / FOLDER / "base", "--nfe", 1, "--max_steps", 1, "--output_dir", "student")
    run("train_speedup.py", *QUIET, *student, cwd=away)
    assert found([FOLDER], home / "tuned/checkpoints", away / "student/checkpoints") == []
    assert "--val_data none" in (last(home / FOLDER / "base") / "README.md").read_text()


def test_a_run_whose_paths_are_damaged_keeps_its_checkpoints(images, tmp_path):
    flags = (*NANO, "--max_steps", 2, "--output_dir", folder := tmp_path / "run")
    run(*flags, "--data", images, "--stop_at", 1)
    before = sample(folder, tmp_path, "--num", 1)
    (folder / "paths.json").write_bytes(b"\0" * 9)
    assert (sample(folder, tmp_path, "--num", 1) == before).all()
    assert "Type --data again" in (message := refused(*flags)) and message.count("paths.json") == 1
    assert "Resuming" in run(*flags, "--data", images).err
    assert found([images], folder / "paths.json")
