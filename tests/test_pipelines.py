"""`common.convert RUN OUT`: diffusers' pipelines of our models, run where nothing of ours can be imported."""

import json
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DiffusionPipeline, DiTPipeline, DiTTransformer2DModel
from markdown_it import MarkdownIt
from PIL import Image

from common.convert.card import write_card
from common.data import decoding as depth
from common.data.decoding import Decoder
from common.export.pipeline import _pixels
from common.pretrained import load
from common.rng import Rng

from helpers import NANO, QUIET, ROOT, put, refused, run, write_text_encoder, write_vae

ELSEWHERE = """
import json, sys, numpy, torch
from diffusers import DiffusionPipeline
sys.modules["common"] = None
for name, options in json.load(open("asked.json")).items():
    pipeline = DiffusionPipeline.from_pretrained(name, trust_remote_code=True)
    images = pipeline(**options, generator=torch.Generator().manual_seed(5)).images
    numpy.save(f"{name}.npy", numpy.stack(images))
"""


def noise(model, count=3):
    return torch.randn(count, *model.space.shape, generator=torch.Generator().manual_seed(5))


def gap(ours, theirs):
    assert np.std(ours) > 5
    return np.abs(np.stack(ours).astype(int) - np.stack(theirs)).max()


def converted(source, out, *flags, **options):
    run("common.convert", source, out, *flags, **options)
    return opened(out)


def opened(folder, **options):
    return DiffusionPipeline.from_pretrained(folder, trust_remote_code=True, **options)


def run_card(folder, monkeypatch):
    """The images of its first snippet."""
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], names := {})
    return names["images"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def folder(teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "pipeline"
    run("common.convert", teacher, out)
    return out


@pytest.fixture(scope="module")
def pipeline(folder):
    return opened(folder)


def test_four_kinds_of_model_give_our_pictures_without_our_code(
    teacher, folder, images, autoencoder, captioned, tmp_path
):
    short = ("--max_steps", 20, "--output_dir")
    run(*NANO, "--data", images, "--vae", autoencoder, *short, tmp_path / "latent")
    text = ("--data", captioned / "images", "--text_encoder", captioned / "encoder")
    run(*NANO, *text, *short, tmp_path / "captioned")
    run("train_speedup.py", *QUIET, "--teacher", teacher, "--nfe", 1, *short, tmp_path / "student")
    prompts, labels = ["a dark square", "light", ""], {"class_labels": [2, 0, 1]}
    cases = {
        teacher: (labels | {"guidance_scale": 2.5, "num_inference_steps": 5}, {"guidance": 2.5, "steps": 5}),
        tmp_path / "latent": (labels, {}),
        tmp_path / "captioned": ({"prompt": prompts, "guidance_scale": 3}, {"prompts": prompts, "guidance": 3}),
        tmp_path / "student": (labels | {"num_inference_steps": 1}, {}),
    }
    shutil.copytree(folder, tmp_path / "away" / teacher.name)
    for source in cases.keys() - {teacher}:
        run("common.convert", source, tmp_path / "away" / source.name)
    put(tmp_path / "away/asked.json", json.dumps({source.name: each[0] for source, each in cases.items()}).encode())
    subprocess.run([sys.executable, "-I", "-c", ELSEWHERE], cwd=tmp_path / "away", check=True)
    for source, (theirs, ours) in cases.items():
        model = load(source)
        pictures = model.images(noise=noise(model), labels=theirs.get("class_labels", ()), **ours)
        assert gap(pictures, np.load(tmp_path / f"away/{source.name}.npy")) <= 1, source
    texts = b"".join(path.read_bytes() for path in (tmp_path / "away").glob("*/**/*.*"))
    assert str(tmp_path).encode() not in texts and str(ROOT).encode() not in texts
    assert str(teacher.parent).encode() not in texts and b"dark square" not in texts
    assert {path.parent.name for path in tmp_path.glob("away/*/samples.png")} == {teacher.name, "latent", "student"}


@pytest.mark.parametrize("case", ["dit-paper", "conditions"], indirect=True)
def test_other_models_give_our_pictures_too(case, unbroken, captioned, tmp_path, monkeypatch):
    pipeline, model = converted(unbroken, tmp_path / "out"), load(unbroken)
    ours, theirs = {}, {}
    if "paper" in case:
        ours, theirs = {"sampler": "ddim", "steps": 7, "guidance": 2}, {"num_inference_steps": 7, "guidance_scale": 2}
    elif model.space.conditioned:
        image = Image.open(captioned / "partners/0020.png").resize((23, 14))
        ours, theirs = {"prompts": "light", "condition_data": image}, {"prompt": "light", "image": image}
    assert gap(model.images(noise=noise(model), **ours), pipeline(latents=noise(model), **theirs).images) <= 1
    if model.space.conditioned:
        made = pipeline(prompt=["light", "dark"], image=image, num_images_per_prompt=2, latents=noise(model, 4)).images
        prompts = ["light", "light", "dark", "dark"]
        assert gap(model.images(noise=noise(model, 4), prompts=prompts, condition_data=image), made) <= 1
        assert len(run_card(tmp_path / "out", monkeypatch)) == 2
    pipeline.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "out")


@pytest.mark.parametrize("kind", ["picture", "colours", "labels"])
def test_a_conditioning_image_is_read_as_in_training(kind, tmp_path):
    notes = {"image_shape": [3, 8, 12], "image_kind": kind, "palette": depth.coloured(np.arange(4096)).tolist()}
    random = np.random.default_rng(0)
    for size in ((8, 12), (48, 64), (31, 17), (5, 6)):
        values = random.integers(256, size=(*size, 4), dtype=np.uint8)
        gray, colour = Image.fromarray(values[..., 0]), Image.fromarray(values[..., :3])
        if kind == "labels":
            images = [gray, gray.convert("P"), Image.fromarray(values[..., 0].astype(np.uint16) * 9)]
        else:
            images = [gray, colour, colour.quantize(9), Image.fromarray(values), Image.fromarray(values).quantize(9)]
        for image in images:
            image.save(path := str(tmp_path / "image.png"))
            assert np.array_equal(_pixels(Image.open(path), notes), Decoder((3, 8, 12), kind=kind)(path, path))
    for wrong in (values, colour.quantize(9) if kind == "labels" else gray.convert("F")):
        with pytest.raises(ValueError, match="image must"):
            _pixels(wrong, notes)


def test_a_get_and_a_student_of_several_steps_give_our_pictures(teacher, tmp_path):
    flags = (*QUIET, "--teacher", teacher, "--output_dir")
    run("train_get.py", *flags, tmp_path / "get", "--model", "GET-Nano", "--num_pairs", 30, "--max_steps", 60)
    pipeline, model = converted(tmp_path / "get", tmp_path / "a"), load(tmp_path / "get")
    assert gap(model.images(noise=noise(model)), pipeline(latents=noise(model)).images) <= 1
    run("train_speedup.py", *flags, tmp_path / "few", "--nfe", 3, "--max_steps", 2)
    pipeline, rng = converted(tmp_path / "few", tmp_path / "b"), Rng(0, "sample", positions=range(3))
    with mock.patch(f"{type(pipeline).__module__}.randn_tensor", lambda shape, *_: rng.normal(*shape[1:])):
        assert gap(load(tmp_path / "few").images(3), pipeline(batch_size=3).images) <= 1


@pytest.mark.parametrize("kind", ["CLIP", "BERT"])
def test_other_text_encoders_export(kind, captioned, tmp_path):
    write_text_encoder(tmp_path / "encoder", kind)
    flags = ("--data", captioned / "images", "--text_encoder", tmp_path / "encoder", "--max_steps", 10)
    run(*NANO, *flags, "--output_dir", tmp_path / "run")
    pipeline, model, prompts = (
        converted(tmp_path / "run", tmp_path / "out"),
        load(tmp_path / "run"),
        ["a", "a dark", ""],
    )
    made = pipeline(latents=noise(model), prompt=prompts, guidance_scale=2, num_inference_steps=3).images
    assert gap(model.images(noise=noise(model), prompts=prompts, guidance=2, steps=3), made) <= 1
    with pytest.raises(ValueError, match="Shorten"):
        pipeline(prompt="dark " * 50)


TURN = "    h = angle_between(now.t, t_next)\n"
NEXT = "            before = now\n"
STEP = "        return FLOW_SAMPLERS[str(sampling.sampler)].step(now, before, t_next, rng, self.network)\n"
HALF_TURN = {TURN: TURN.replace("= ", "= 0.5 * ")}
USES_LEN = {"1000 * t, batch": "1000 * t.view(len(z)), batch"}
ADVANCES_TO_THE_END = {" if t_next > 0 else now.estimate\n": "\n"}
TWO_STEPS = {"cfg.steps or sampler.steps": "2"}  # each step that is built in is slow to trace
# It does not branch, and ends far from the estimate only when its last step is also its first.
OWN_LAST_STEP = "        return (t_next > 0) * z + (t_next == 0) * (1 - now.t**32 / 2) * now.estimate\n"
EDITS = {  # and whether one step can still be exported alone
    "step": (HALF_TURN | USES_LEN, True),
    "branch": (
        {STEP: "        if t_next == 0:\n            return 0.9 * now.estimate\n" + STEP}
        | ADVANCES_TO_THE_END
        | TWO_STEPS,
        False,
    ),
    "last step": (
        {STEP: STEP.replace("return", "z =") + OWN_LAST_STEP} | HALF_TURN | ADVANCES_TO_THE_END | TWO_STEPS,
        False,
    ),
    "loop": ({NEXT: NEXT + "            z = z * z.new_full((len(z), 1, 1, 1), 0.9)\n"} | TWO_STEPS, False),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_copy_s_own_sampler_is_what_is_exported(edit, teacher, tmp_path):
    changes, stepwise = EDITS[edit]
    text = (ROOT / "train_dit.py").read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    script = put(tmp_path / "train_dit.py", text.encode())
    message = run("common.convert", teacher, tmp_path / "out", "--script", script).err
    assert ("default settings are built in" in message) != stepwise
    pipeline, model = opened(tmp_path / "out"), load(teacher, script=[script])
    theirs = pipeline(latents=noise(model)).images
    unedited = load(teacher).images(noise=noise(model), steps=model.model.defaults.steps)
    assert gap(model.images(noise=noise(model)), theirs) <= 1 < gap(unedited, theirs)
    if stepwise:
        assert (
            gap(model.images(noise=noise(model), steps=1), pipeline(latents=noise(model), num_inference_steps=1).images)
            <= 1
        )
    else:
        for options in ({"num_inference_steps": 3}, {"guidance_scale": 2}):
            with pytest.raises(ValueError, match="own"):
                pipeline(**options)


def test_the_card_has_the_classes_a_grid_and_lines_that_run(folder, teacher, monkeypatch):
    assert np.mean(run_card(folder, monkeypatch)) == pytest.approx(40, abs=20)
    card = (folder / "README.md").read_text()
    assert '    2: "2"\n' in card and "    loss: " in card and "(samples.png)" in card
    assert gap(load(teacher).images(1), [np.array(Image.open("samples.png"))[2:10, 2:10, 0]]) <= 1


def test_a_class_s_name_stays_text_in_the_card(teacher, tmp_path):
    model = load(teacher)
    model.space.classes[:] = ["<img src=x>", "a\n\n# b\r![c](d)", "``` é"]
    write_card(model, tmp_path, [])
    tokens = MarkdownIt().parse(huggingface_hub.ModelCard.load(tmp_path / "README.md").text)
    listed = next(token.content for token in tokens if token.type == "code_block")
    assert [json.loads(line.partition(": ")[2]) for line in listed.splitlines()] == model.space.classes


def test_mistakes_are_named(pipeline, autoencoder, tmp_path):
    mistakes = [
        {"class_labels": [3]}, {"class_labels": "ant"}, {"class_labels": []}, {"class_labels": [0.5]}, {"prompt": "a"},
        {"num_inference_steps": 0}, {"output_type": "latent"}, {"num_images_per_prompt": 0},
        {"batch_size": 3, "class_labels": [0, 1]}, {"latents": torch.zeros(1, 1, 4, 4)},
        {"latents": torch.zeros(1, 1, 8, 8), "num_images_per_prompt": 2},
    ]  # fmt: skip
    for options in mistakes:
        with pytest.raises(ValueError, match=next(iter(options))):
            pipeline(**options)
    assert "from noise" in refused("common.convert", autoencoder, tmp_path / "no") and not (tmp_path / "no").exists()


def test_each_way_to_ask_for_several_images_gives_the_model_s_own(pipeline, teacher):
    model = load(teacher)
    start = torch.cat([torch.randn(1, 1, 8, 8, generator=each) for each in seeded(4)])
    ways = [
        ([2, 2, 0, 0], {"class_labels": ["2", 0], "num_images_per_prompt": 2}),
        ([0, 0, 1, 1], {"batch_size": 2, "num_images_per_prompt": 2}),
        ([1], {"class_labels": 1, "num_images_per_prompt": 4}),
        ([1], {"class_labels": torch.tensor([1]), "batch_size": 4}),
        ([1], {"class_labels": "1"}),
    ]
    for labels, options in ways:
        made = pipeline(**options, generator=seeded(4), num_inference_steps=2).images
        assert gap(model.images(noise=start, labels=labels, steps=2), made) <= 1, options


def test_the_graphs_follow_the_device_and_leave_no_weights_behind(folder, monkeypatch):
    """'meta' stands in for a GPU."""

    def devices(pipeline):
        """Those of its weights, and of the outputs of a step."""
        graphs = pipeline.graphs.graphs
        x, t = torch.ones(2, 1, 8, 8, device="meta"), torch.ones(2, device="meta")
        outputs = [graphs["denoiser"](x, t, t, t.long()), graphs["step"](x, x, t, x, x, t, t, x)]
        weights = [value for graph in graphs.values() for value in graph.state_dict().values()]
        return {each.device.type for each in outputs + weights}

    moved = opened(folder)
    weight = weakref.ref(next(moved.graphs.graphs["denoiser"].parameters()))
    assert devices(moved.to("meta")) == {moved.device.type} == {"meta"} and weight() is None
    monkeypatch.setattr("diffusers.pipelines.pipeline_utils.SUPPORTED_DEVICE_MAP", ["meta"])
    with pytest.warns(UserWarning, match="dtype"):  # as in the Hub's own snippet
        mapped = opened(folder, dtype=torch.bfloat16, device_map="meta")
    assert devices(mapped) == {mapped.device.type} == {"meta"} and mapped.dtype == torch.float32


# ---- beside diffusers' own DiTPipeline


def seeded(count):
    return [torch.Generator().manual_seed(seed) for seed in range(count)]


def draw(pipeline, class_labels=(1, 2), **options):
    options = {"generator": seeded(1)[0], "num_inference_steps": 2, "output_type": "np"} | options
    return pipeline(class_labels, **options).images


def repeats(pipeline, change):
    """Whether its images are the same after `change`, which may return another pipeline."""
    before = draw(pipeline)
    return np.array_equal(before, draw(change() or pipeline))


def saves_and_outlives_its_folder(pipeline, work):
    pipeline.save_pretrained(work, safe_serialization=True)
    before = contents(work)
    again = opened(work)
    again.save_pretrained(work)
    after = contents(work)
    shutil.rmtree(work)
    kept = [after[name] == before[name] for name in before if name.suffix != ".json"]  # diffusers notes the path there
    return all(kept) and repeats(pipeline, lambda: again)


def pushes(pipeline, work):
    """Through a mock of the Hub's client, which has the real one's signatures."""
    create = mock.create_autospec(huggingface_hub.create_repo, return_value=SimpleNamespace(repo_id="me/model"))
    upload = mock.create_autospec(huggingface_hub.upload_folder)
    upload.side_effect = lambda folder_path, repo_id, **_: shutil.copytree(
        folder_path, work / repo_id, dirs_exist_ok=True
    )
    client = {"create_repo": create, "upload_folder": upload}
    with (
        mock.patch.multiple(huggingface_hub, **client),
        mock.patch.multiple("diffusers.utils.hub_utils", **client),
        mock.patch("diffusers.pipelines.pipeline_utils.create_repo", create),
        mock.patch.object(huggingface_hub.ModelCard, "load", return_value=huggingface_hub.ModelCard("---\n{}\n---\n")),
    ):
        pipeline.push_to_hub("model", private=True)
        pipeline.save_pretrained(str(work / "saved"), push_to_hub=True, private=False)
    asked = [(call.args, call.kwargs["private"]) for call in create.call_args_list]
    assert asked == [(("model",), True), (("saved",), False)] and upload.call_count == 2
    return (work / "me/model/README.md").exists() and repeats(pipeline, lambda: opened(work / "me/model"))


def under_autocast(pipeline, work):
    with torch.autocast("cpu"):
        made = draw(pipeline)
    return np.abs(made - draw(pipeline)).mean() < 0.05


def offloaded(pipeline, work):
    try:
        return repeats(pipeline, lambda: pipeline.enable_model_cpu_offload(device="cpu"))
    finally:
        pipeline.remove_all_hooks()


ALIKE = {  # each gives the same for both
    "pil": lambda p, _: [(image.size, image.mode) for image in draw(p, output_type="pil")],
    "np": lambda p, _: (draw(p).shape, draw(p).dtype, 0 <= draw(p).min() < draw(p).max() <= 1),
    "pt": lambda p, _: draw(p, output_type="pt").shape,
    "positional": lambda p, _: [each.shape for each in p([0, 1], 2.0, seeded(2), 2, "np", False)],
    "generators": lambda p, _: np.allclose(draw(p, generator=seeded(2))[:1], draw(p, [1]), atol=1e-4),
    "no guidance": lambda p, _: np.array_equal(draw(p, guidance_scale=0), draw(p, guidance_scale=1)),
    "guidance": lambda p, _: not np.array_equal(draw(p, guidance_scale=3), draw(p, guidance_scale=1)),
    "names": lambda p, _: (p.get_label_ids(["2", "0"]), p.labels),
    "to": lambda p, _: repeats(p, lambda: p.to("cpu")) and (p.device, p.dtype),
    "from its components": lambda p, _: repeats(p, lambda: type(p)(**p.components)),
    **{call.__name__: call for call in (saves_and_outlives_its_folder, pushes, under_autocast, offloaded)},
}
REFUSED = {  # by ours, with this word
    "scheduler": lambda p, _: setattr(p, "scheduler", DDIMScheduler()),
    "variant": lambda p, work: p.save_pretrained(work, variant="fp16"),
    "max_shard_size": lambda p, work: p.save_pretrained(work, max_shard_size="1GB"),
    "generator": lambda p, _: draw(p, [0, 1], generator=seeded(3)),
    "class_labels": lambda p, _: draw(p, [1000]),
    "enable_sequential_cpu_offload": lambda p, _: p.enable_sequential_cpu_offload(device="cpu"),
}


def test_ours_does_as_diffusers_own_dit_pipeline_or_refuses_by_name(pipeline, tmp_path):
    transformer = DiTTransformer2DModel(2, 8, 4, 8, 1, sample_size=4, patch_size=2).eval()
    theirs = DiTPipeline(transformer, write_vae(tmp_path / "vae"), DDIMScheduler(), {i: str(i) for i in range(3)})
    for name, call in ALIKE.items():
        expected = call(theirs, tmp_path / "theirs" / name)
        assert expected and call(pipeline, tmp_path / "ours" / name) == expected, name
    for word, call in REFUSED.items():
        call(theirs, tmp_path / word)
        with pytest.raises(ValueError, match=word):
            call(pipeline, tmp_path / word)
