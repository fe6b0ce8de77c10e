"""--init_from, --lora, and latents drawn from a posterior."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from common import add_lora, encode_data
from common.codecs import Pixels
from common.errors import UserError
from common.generate.request import choose_labels
from common.interfaces import Space
from common.pretrained import load
from common.rng import Rng

from helpers import (
    NANO,
    QUIET,
    assert_identical,
    config,
    last,
    log,
    opened,
    pictures,
    randomize,
    refused,
    run,
    sample,
    tensors,
    untouched,
    write_folder,
    write_unet,
    write_vae,
)  # fmt: skip


@pytest.fixture(scope="module")
def adapting(teacher, tmp_path_factory):
    """The command of a --lora run on two new classes, and its folder once it has run unbroken."""
    folder = tmp_path_factory.mktemp("adapting")
    images, labels = pictures(12, classes=2)
    source = ("--init_from", teacher, "--data", write_folder(folder / "data", 255 - images, labels + 7))
    command = ("train_dit.py", *QUIET, *source, "--lora", 2, "--max_steps", 8, "--save_every", 4, "--log_every", 1)
    run(*command, "--output_dir", folder / "run")
    return command, folder / "run"


def test_lora_trains_and_stores_only_adapters_and_class_rows_beside_one_frozen_copy(adapting):
    _, folder = adapting
    assert all(".lora_" in key or "label_embedding.rows" in key or "gaussian" in key for key in tensors(folder))
    copies = list(folder.glob("checkpoints/*/frozen/model.safetensors"))
    assert len(copies) == 2 and len({path.stat().st_ino for path in copies}) == 1


def test_a_merged_run_is_its_source_plus_a_change_of_that_rank_and_samples_alike(adapting, teacher, tmp_path):
    _, folder = adapting
    run("common.convert", folder, tmp_path / "merged")
    before, after = (load_file(each / "ema.safetensors") for each in (last(teacher), tmp_path / "merged"))
    assert before.keys() == after.keys()
    for name in before.keys() - {"label_embedding.weight"}:
        adapted = name.startswith("blocks") and before[name].ndim == 2
        change = after[name] - before[name]
        assert torch.linalg.matrix_rank(change, rtol=1e-3) == 2 if adapted else not change.any(), name
    assert torch.equal(before["label_embedding.weight"][-1], after["label_embedding.weight"][-1])
    assert np.array_equal(sample(folder, tmp_path, "--num", 4), sample(tmp_path / "merged", tmp_path, "--num", 4))


def test_the_adapters_are_peft_s_in_their_names_start_values_and_gradients():
    import peft

    def network():
        torch.manual_seed(0)
        model = torch.nn.Module()
        model.blocks = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 4, bias=False))
        model.label_embedding = torch.nn.Embedding(3, 6)
        return model

    ours = add_lora(network(), 2)
    theirs = peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["0", "2"]), network())
    torch.testing.assert_close(ours.blocks.state_dict(), theirs.blocks.state_dict())
    theirs.blocks.load_state_dict(randomize(ours.blocks, 0.5).state_dict())
    x = torch.randn(3, 7, 6)
    for model in (ours, theirs):
        model.blocks(x).square().sum().backward()
    torch.testing.assert_close(
        *({name: p.grad for name, p in each.blocks.named_parameters()} for each in (ours, theirs))
    )


def test_a_lora_run_s_preview_is_what_its_merged_checkpoint_samples(adapting, tmp_path):
    """The preview comes from the adapters' own layers."""
    probe = f"""
import common.run, torch
def preview(self, generator):
    x, half = torch.linspace(-1, 1, 128).view(2, 1, 8, 8), torch.full((2,), 0.5)
    torch.save(generator.denoise(x, half, half, torch.arange(2)), {str(tmp_path / "seen.pt")!r})
common.run.Run.preview = preview
"""
    run(*adapting[0], "--sample_every", 8, "--output_dir", tmp_path / "run", before=probe)
    x, half = torch.linspace(-1, 1, 128).view(2, 1, 8, 8), torch.full((2,), 0.5)
    merged = load(tmp_path / "run").model.denoise(x, half, half, torch.arange(2))
    assert torch.allclose(merged, torch.load(tmp_path / "seen.pt"), atol=1e-4)


def test_a_lora_run_resumes_exactly_without_its_source_and_keeps_its_rank(adapting, teacher, tmp_path):
    command, unbroken = adapting
    command = (*command, "--init_from", shutil.copytree(teacher, tmp_path / "source"))
    run(*command, "--output_dir", tmp_path / "run", "--stop_at", 3)
    shutil.rmtree(tmp_path / "source")
    assert "--lora" in untouched(tmp_path / "run", *command, "--lora", 4)
    run(*command, "--output_dir", tmp_path / "run")
    assert_identical(tmp_path / "run", unbroken)


def test_two_processes_adapt_as_one_does(adapting, tmp_path):
    run(*adapting[0], "--output_dir", tmp_path, processes=2)
    assert log(tmp_path, "loss") == pytest.approx(log(adapting[1], "loss"), rel=1e-3)


def test_a_lora_run_is_a_source_for_a_full_fine_tune(adapting, images, tmp_path):
    run(
        "train_dit.py", *QUIET, "--init_from", adapting[1], "--data", images, "--max_steps", 1, "--output_dir", tmp_path
    )
    assert config(tmp_path)["lora"] == 0 and "ema/blocks.0.qkv.weight" in tensors(tmp_path)


def test_a_fine_tune_takes_a_third_of_the_rate_and_moves_its_classes_faster(teacher, images, tmp_path):
    """Adam's first step moves each value by the rate."""
    flags = ("--data", images, "--max_steps", 1, "--warmup_steps", 1, "--weight_decay", 0, "--output_dir", tmp_path)
    run("train_dit.py", *QUIET, "--init_from", teacher, *flags)
    new, old, rate = tensors(tmp_path), tensors(teacher), 1.2e-2 / 3 * config(tmp_path)["adamw_factor"]
    for name, factor in (("output.weight", 1), ("label_embedding.weight", 200)):
        assert (new[f"model/{name}"] - old[f"ema/{name}"]).abs().max() == pytest.approx(factor * rate, rel=0.02)


def test_what_cannot_be_fine_tuned_says_what_to_do(images, tmp_path):
    flags = (*NANO, "--data", images, "--output_dir", tmp_path / "run")
    assert "--init_from" in refused(*flags, "--lora", 2)
    write_unet(tmp_path / "unet")
    assert "--teacher" in refused(*flags, "--init_from", tmp_path / "unet")


def test_a_class_answers_to_any_of_its_names_and_a_shared_name_gives_both_indices():
    space = Space(Pixels((1, 8, 8)), ["tench, Tinca tinca", "crane", "sea lion", "crane, derrick"])
    assert choose_labels(space, ["tinca tinca", "derrick", "tench"], 3).tolist() == [0, 3, 0]
    with pytest.raises(UserError, match=r"1 for 'crane' or 3 for"):
        choose_labels(Space(space.codec, ["tench", "crane", "sea lion", "crane"]), ["crane"], 1)


@pytest.mark.parametrize("crop", ["center", "random"], ids=["cached", "on the fly"])
def test_training_draws_latents_from_diffusers_own_posterior(images, tmp_path, crop):
    vae = write_vae(tmp_path, scaling_factor=2.0)
    pixels = opened(images).head(1).x
    data = encode_data(opened(images, train=True, crop=crop), str(tmp_path), draw=True)
    x, *_ = data.read(0, np.full(5, 0.9))
    batch = (
        data.head(1)._replace(x=torch.as_tensor(np.array(x))[None]).map(lambda part: part.expand(4000, *part.shape[1:]))
    )
    drawn = data.prepare(batch, torch.device("cpu"), Rng(0, positions=range(4000))).x
    posterior = vae.encode(pixels).latent_dist
    standardised = (drawn / 2 - posterior.mean) / posterior.std
    assert standardised.mean(0).abs().max() < 0.07 and (standardised.std(0) - 1).abs().max() < 0.06


def test_a_run_that_draws_resumes_exactly_and_differs_from_one_on_the_mode(images, tmp_path):
    write_vae(tmp_path / "vae")
    command = (*NANO, "--data", images, "--vae", tmp_path / "vae", "--max_steps", 4, "--log_every", 1, "--output_dir")
    run(*command, tmp_path / "whole"), run(*command, tmp_path / "mode", "--no_posterior")
    run(*command, tmp_path / "broken", "--stop_at", 2), run(*command, tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert log(tmp_path / "whole", "loss") != log(tmp_path / "mode", "loss")
