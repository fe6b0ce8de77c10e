"""The Hub's real client, against a mock of the Hub on loopback."""

import hashlib
import http.server
import json
import re
import shutil
import threading
from urllib.parse import unquote, urlparse

import pytest

from helpers import (
    NANO,
    QUIET,
    assert_identical,
    config,
    last,
    put,
    refused,
    run,
    sample,
    write_text_encoder,
    write_unet,
)

ROUTES = (
    r"/api/models/(?P<name>\w+/\w+)(/(?P<kind>revision|tree)/(?P<revision>\w+))?",
    r"/(?P<name>\w+/\w+)/(?P<kind>resolve)/(?P<revision>\w+)/(?P<file>.+)",
)


def sha(content):
    return hashlib.sha1(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        asked = next(filter(None, (re.fullmatch(route, path) for route in ROUTES)), None)
        if not asked or not (history := self.server.histories.get(asked["name"])):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = list(history)[-1] if asked["revision"] in (None, "main") else asked["revision"]
        if commit not in history:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = history[commit]
        if asked["kind"] == "tree":
            tree = [{"type": "file", "path": name, "size": len(file), "oid": sha(file)} for name, file in files.items()]
            return self.reply(200, {}, json.dumps(tree).encode())
        if asked["kind"] != "resolve":
            info = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, {}, json.dumps(info).encode())
        if asked["name"] in self.server.gated:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if asked["file"] not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.reply(200, {"X-Repo-Commit": commit, "ETag": sha(files[asked["file"]])}, files[asked["file"]])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache = cache
        self.histories = {}  # each repository's commits, and each commit's files
        self.gated = set()

    def upload(self, name, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = sha(repr(files).encode())
        self.histories.setdefault(name, {})[commit] = files
        return commit

    def forget_downloads(self):
        shutil.rmtree(self.cache)

    def client(self, offline=False):
        """The text that points a command at it. The client has read its environment before a command is forked."""
        return f"""
import huggingface_hub.constants as constants
constants.ENDPOINT = "http://127.0.0.1:{self.server_port}"
constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{{repo_id}}/resolve/{{revision}}/{{filename}}"
constants.HF_HUB_CACHE = {str(self.cache)!r}
constants.HF_HUB_OFFLINE = {offline}
constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = constants.HF_HUB_DISABLE_TELEMETRY = True
import huggingface_hub.hf_api
huggingface_hub.hf_api.api.endpoint = constants.ENDPOINT
"""


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "downloads") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_branch_from_the_hub_goes_on_as_the_run_itself_does_and_sampling_fetches_no_optimizer(hub, images, tmp_path):
    flags = (*NANO, "--data", images, "--max_steps", 4, "--output_dir")
    run(*flags, tmp_path / "run", "--stop_at", 2)
    hub.upload("someone/dit", last(tmp_path / "run"))
    sample("someone/dit", tmp_path, "--num", 1, "--steps", 1, before=hub.client())
    assert list(hub.cache.rglob("ema.safetensors")) and not list(hub.cache.rglob("optimizer.safetensors"))
    run(*flags, tmp_path / "branch", "--branch_from", "someone/dit", before=hub.client())
    run(*flags, tmp_path / "run")
    assert_identical(tmp_path / "branch", tmp_path / "run")


def test_a_pipeline_that_diffusers_has_cached_opens_offline(hub, tmp_path):
    write_unet(tmp_path / "unet")
    put(tmp_path / "unet/README.md", b"---\nlicense: mit\n---\n")
    hub.upload("someone/unet", tmp_path / "unet")
    download = put(tmp_path / "download.py", b"import diffusers; diffusers.DiffusionPipeline.download('someone/unet')")
    run(download, before=hub.client())
    assert not list(hub.cache.rglob("README.md"))

    flags = ("--num", 1, "--steps", 2)
    offline = sample("someone/unet", tmp_path, *flags, before=hub.client(offline=True))
    assert (offline == sample(tmp_path / "unet", tmp_path, *flags)).all()
    student = ("train_speedup.py", *QUIET, "--teacher", "someone/unet", "--nfe", 1, "--max_steps", 2, "--output_dir")
    for stop in (1, 2):  # the resume asks for a commit, and not for the newest
        message = run(*student, tmp_path / "run", "--stop_at", stop, before=hub.client(offline=True)).err
        assert message.count("lacks its card") == 1
    message = refused("common.sample", "someone/else", "--out", tmp_path / "x.png", before=hub.client(offline=True))
    assert "offline, give a local folder" in message


def test_a_gated_or_private_repository_says_how_to_log_in(hub, tmp_path):
    hub.upload("someone/gated", put(tmp_path / "model/config.json", b"{}").parent)
    hub.gated.add("someone/gated")
    gated = refused("common.sample", "someone/gated", "--out", tmp_path / "x.png", before=hub.client())
    private = refused("common.sample", "someone/private", "--out", tmp_path / "x.png", before=hub.client())
    assert "is gated" in gated and "hf auth login" in gated and "Check the name" not in gated
    assert "Check the name" in private and "hf auth login" in private


def test_a_model_opens_and_resumes_after_its_text_encoder_s_repository_has_changed(hub, captioned, tmp_path):
    commit = hub.upload("someone/text", captioned / "encoder")
    flags = (*NANO, "--data", captioned / "images", "--text_encoder", "someone/text", "--max_steps", 3, "--output_dir")
    prompt = ("--prompts", "a dark square", "--num", 1, "--steps", 2)
    run(*flags, tmp_path / "unbroken", before=hub.client())
    expected = sample(tmp_path / "unbroken", tmp_path, *prompt, before=hub.client())
    run(*flags, tmp_path / "run", "--stop_at", 1, before=hub.client())

    write_text_encoder(tmp_path / "other", seed=1)
    newest = hub.upload("someone/text", tmp_path / "other")
    hub.forget_downloads()
    assert (sample(tmp_path / "unbroken", tmp_path, *prompt, before=hub.client()) == expected).all()
    run(*flags, tmp_path / "run", before=hub.client())
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert config(last(tmp_path / "run"))["hub_commits"] == {"someone/text": commit}
    run(*flags, tmp_path / "new", "--stop_at", 1, before=hub.client())
    assert config(last(tmp_path / "new"))["hub_commits"] == {"someone/text": newest}

    # Without its history, the repository serves only if the weights are still the same.
    del hub.histories["someone/text"][commit]
    hub.forget_downloads()
    message = refused("common.sample", tmp_path / "unbroken", "--out", tmp_path / "x.png", *prompt, before=hub.client())
    assert "no longer has the commit" in message and "has changed since" in message
    card = put(shutil.copytree(captioned / "encoder", tmp_path / "same") / "README.md", b"A new card")
    hub.upload("someone/text", card.parent)
    assert (sample(tmp_path / "unbroken", tmp_path, *prompt, before=hub.client()) == expected).all()


def test_a_student_resumes_with_the_teacher_that_it_began_with(hub, tmp_path):
    write_unet(tmp_path / "unet")
    hub.upload("someone/unet", tmp_path / "unet")
    flags = ("train_speedup.py", *QUIET, "--teacher", "someone/unet", "--nfe", 1, "--max_steps", 2, "--output_dir")
    run(*flags, tmp_path / "unbroken", before=hub.client())
    run(*flags, tmp_path / "run", "--stop_at", 1, before=hub.client())
    write_unet(tmp_path / "unet", prediction="v_prediction")
    hub.upload("someone/unet", tmp_path / "unet")
    hub.forget_downloads()
    run(*flags, tmp_path / "run", before=hub.client())
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_a_fine_tune_that_was_uploaded_over_its_source_is_the_one_that_is_taken(hub, images, tmp_path):
    flags = (*NANO, "--data", images, "--max_steps", 1, "--output_dir")
    run(*flags, tmp_path / "0")
    for turn in (1, 2):
        commit = hub.upload("someone/dit", last(tmp_path / str(turn - 1)))
        run(*flags, tmp_path / str(turn), "--init_from", "someone/dit", before=hub.client())
        assert config(last(tmp_path / str(turn)))["hub_commits"] == {"someone/dit": commit}


@pytest.mark.parametrize("lacks_a_tensor", [False, True])
def test_a_text_encoder_s_report_is_printed_only_if_it_lacks_a_tensor(lacks_a_tensor, captioned, tmp_path):
    from safetensors.torch import load_file, save_file

    file = shutil.copytree(captioned / "encoder", tmp_path / "encoder") / "model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"] = weights["shared.weight"].clone()  # as Flan-T5 has
    if lacks_a_tensor:
        del weights["encoder.final_layer_norm.weight"]
    save_file(weights, file, {"format": "pt"})
    code = f"from common.text import TextEncoder; TextEncoder({str(file.parent)!r}).model"
    message = run(put(tmp_path / "load.py", code.encode())).err
    assert ("UNEXPECTED" in message) == ("MISSING" in message) == lacks_a_tensor
