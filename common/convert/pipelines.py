"""Writing any model of images as a diffusers pipeline, and reading the paper's DiT from one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from common import checkpoint, files, migration, pretrained, privacy
from common.codecs import Pixels
from common.config import publishable
from common.convert import targets
from common.diffusers_models import load, require_all
from common.errors import UserError, brief, notice
from common.interfaces import Codec, Source, Space

NULL_CLASS = 1000  # where DiTPipeline looks for it
METADATA = "generative_scripts.json"  # what diffusers has no place for: the classes, and how the data was read
SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}
LAYERS = {"embedding.linear": "pos_embed.proj", "modulation": "proj_out_1", "output": "proj_out_2"}
BLOCK_LAYERS = {
    "modulation": "norm1.linear",
    "projection": "attn1.to_out.0",
    "mlp.up": "ff.net.0.proj",
    "mlp.down": "ff.net.2",
}
SHARED_LAYERS = {  # diffusers repeats these in every block
    "time_embedding.0": "norm1.emb.timestep_embedder.linear_1",
    "time_embedding.2": "norm1.emb.timestep_embedder.linear_2",
    "label_embedding": "norm1.emb.class_embedder.embedding_table",
}


def export(source: str, out: Path, script: Sequence[str] = ()) -> None:
    """Write a DiTPipeline if the model fits one, and else a pipeline of graphs, beside any parts that diffusers has."""
    from common.convert import card
    from common.export.writing import write_pipeline

    loaded = pretrained.load(source, script=script, device="cpu")
    space = loaded.space
    has_counterpart = _has_counterpart(loaded.model, space)
    usage = []
    with files.atomic(out) as partial:
        if has_counterpart:
            _write_diffusers_classes(loaded, partial)
        if (partial / "model_index.json").exists():
            usage.append(card.DIT_PIPELINE_USAGE)
        elif space.kind == "pictures" or not has_counterpart:
            write_pipeline(loaded, partial)
            usage.append(card.graph_pipeline_usage(space))
        if has_counterpart and not (loaded.path / "autoencoder").is_dir():
            usage.append(card.TRANSFORMER_USAGE)
        card.write_card(loaded, partial, usage)


@runtime_checkable
class _HasConfig(Protocol):
    """A model that keeps its script's settings."""

    cfg: Any


@runtime_checkable
class _HasTimeDivisor(Protocol):
    """Settings that choose between diffusers' timestep embedding and that of the papers' code."""

    time_divisor: int


def _has_counterpart(model: object, space: Space) -> bool:
    """Whether diffusers' own DiT is the same network."""
    if not (isinstance(model, nn.Module) and isinstance(model, _HasConfig)):
        return False
    cfg: Any = model.cfg
    network: Any = dict(model.named_children()).get("network")
    if type(network).__name__ != "DiT" or cfg.recipe != "paper" or space.kind == "beatmaps":
        return False
    if isinstance(cfg, _HasTimeDivisor) and cfg.time_divisor != 127:
        return False
    is_square = space.shape[1] == space.shape[2] and space.shape[1] % network.embedding.patch == 0
    return is_square and not (cfg.qk_norm or space.conditioned)


def _write_diffusers_classes(loaded: pretrained.Pretrained, folder: Path) -> None:
    """Write the DiT and its scheduler in diffusers' own classes, and as a DiTPipeline if its autoencoder fits one."""
    import diffusers

    cfg = loaded.model.cfg
    space = loaded.space
    transformer = to_transformer(loaded.model.network, space)
    scheduler: Any = diffusers.DDIMScheduler(
        beta_schedule=SCHEDULES[cfg.beta_schedule], clip_sample=False,
        timestep_spacing="trailing" if cfg.beta_schedule == "linear" else "leading",
    )  # fmt: skip
    autoencoder = loaded.path / "autoencoder"
    if _fits_pipeline(autoencoder, space):
        vae = load("AutoencoderKL", autoencoder, "its autoencoder")
        diffusers.DiTPipeline(transformer, vae, scheduler).save_pretrained(folder)
        index = files.read_json(folder / "model_index.json") | {"id2label": dict(enumerate(space.classes))}
        files.write_json(folder / "model_index.json", index)
    else:
        transformer.save_pretrained(folder / "transformer")
        scheduler.save_pretrained(folder / "scheduler")
        files.stage(folder, space.codec.files())
    described = privacy.public_space(checkpoint.describe_space(space))
    files.write_json(folder / METADATA, {"format_version": 1, "space": described, "licences": space.licences})
    for path in [*folder.rglob("*config.json"), *folder.glob("model_index.json")]:
        text = publishable(path)
        if isinstance(text, bytes):
            path.write_bytes(text)


def _fits_pipeline(autoencoder: Path, space: Space) -> bool:
    """Whether DiTPipeline can run the model. It ignores an autoencoder's shift, and has room for 1,000 classes."""
    config = files.read_json(autoencoder / "config.json") if autoencoder.is_dir() else {}
    plain = not any(config.get(key) for key in ("shift_factor", "latents_mean", "latents_std"))
    return config.get("_class_name") == "AutoencoderKL" and plain and space.num_classes <= NULL_CLASS


# ------------------------------------------------------------------------------------------------------- from diffusers


def bring_in(source: str, out: Path, scratch: Path, vae: str = "") -> None:
    """Make a checkpoint of ours in `out` from a DiT in diffusers' layout. `scratch` is an empty folder to work in."""
    import diffusers

    def load_whole(kind: Any, folder: Path) -> Any:
        model, report = kind.from_pretrained(folder, low_cpu_mem_usage=False, output_loading_info=True)
        require_all(report, folder)
        return model

    try:  # diffusers reads .bin files with weights_only=True
        folder = Path(source if Path(source).is_dir() else diffusers.DiffusionPipeline.download(source))
        transformer = load_whole(diffusers.DiTTransformer2DModel, folder / "transformer")
        if (folder / "vae").is_dir():
            load_whole(diffusers.AutoencoderKL, folder / "vae").save_pretrained(scratch)
    except UserError:
        raise
    except Exception as error:  # diffusers and the Hub's client raise unrelated types
        raise UserError(
            f"{source} is neither one of our checkpoints nor a DiT in diffusers' layout: {brief(error)}"
        ) from None
    config = transformer.config
    schedule = files.read_json(folder / "scheduler" / "scheduler_config.json")
    _require_paper_dit(source, config, schedule)

    codec: Codec = Pixels((config.in_channels, config.sample_size, config.sample_size))
    if (folder / "vae").is_dir():
        vae_config = files.read_json(scratch / "config.json")
        side = config.sample_size * 2 ** (len(vae_config["block_out_channels"]) - 1)
        autoencoder = pretrained.locate(vae, "--vae") if vae else scratch
        codec = checkpoint.open_autoencoder(autoencoder, (vae_config["in_channels"], side, side))
    elif vae:
        raise UserError(f"--vae takes the place of a pipeline's own, and {source} has none. Leave it out.")
    index = files.read_json(folder / "model_index.json") if (folder / "model_index.json").is_file() else {}
    class_names = index.get("id2label") or {}
    space = Space(codec, [class_names.get(str(i), str(i)) for i in range(config.num_embeds_ada_norm)])
    metadata = files.read_json(folder / METADATA) if (folder / METADATA).is_file() else {}
    if metadata:  # the folder was written by `export`
        ours = migration.space(metadata["space"])
        if not (folder / "vae").is_dir():
            codec = checkpoint.restore_space(ours, folder, (), "cpu").codec
        space = Space(codec, ours["classes"], ours["class_counts"], Source.restore(ours["source"]))

    heads = config.num_attention_heads
    name = targets.dit_name(config.num_layers, heads * config.attention_head_dim, heads, config.patch_size)
    our_schedules = {theirs: ours for ours, theirs in SCHEDULES.items()}
    settings: dict[str, Any] = {
        "recipe": "paper",
        "model": name,
        "beta_schedule": our_schedules[schedule["beta_schedule"]],
        "time_divisor": 128 if metadata.get("time_divisor") == 128 else 127,
    }
    licences = set(metadata.get("licences", []))
    if name == "DiT-XL/2" and space.num_classes == 1000 and not metadata:
        notice(
            f"{source} is taken for DiT's released weights, whose time embedding divides by 128 and not diffusers' 127."
        )
        settings |= targets.PAPERS["dit"]
        licences.add(privacy.DIT_LICENCE)
    _, network = targets.empty_network("train_dit.py", settings, space)
    weights = from_transformer(transformer, network, space.num_classes)
    space.licences = sorted({*licences, *privacy.licences_of_card(folder)})
    targets.write(out, "train_dit.py", settings, space, weights)


def _require_paper_dit(source: str, config: Any, schedule: dict[str, Any]) -> None:
    """Refuse a transformer or a noise schedule that our DiT cannot reproduce."""
    expected = {"num_train_timesteps": 1000, "prediction_type": "epsilon", "beta_start": 1e-4, "beta_end": 0.02}
    differs = any(schedule.get(key, value) != value for key, value in expected.items())
    if differs or schedule.get("beta_schedule") not in SCHEDULES.values():
        raise UserError(f"{source} does not use the paper's noise prediction with its linear or cosine schedule.")
    learns_variance = config.out_channels == 2 * config.in_channels
    if not (learns_variance and config.activation_fn == "gelu-approximate" and config.attention_bias):
        raise UserError(
            f"{source} is not the paper's DiT, which has a learned variance, tanh-GELU and attention biases."
        )
    if config.norm_elementwise_affine or config.norm_eps > 1e-5:
        raise UserError(
            f"{source} has norms with a learned scale or a norm_eps above 1e-5, and our DiT's have neither."
        )


# ---------------------------------------------------------------------------------------------------------- the weights


def their_names(name: str, depth: int) -> list[str]:
    """Where one of our tensors lies in diffusers' model: in one place, in every block, or split into q, k and v."""
    layer, kind = name.rsplit(".", 1)
    if layer in LAYERS:
        return [f"{LAYERS[layer]}.{kind}"]
    if layer in SHARED_LAYERS:
        return [f"transformer_blocks.{i}.{SHARED_LAYERS[layer]}.{kind}" for i in range(depth)]
    _, i, layer = layer.split(".", 2)
    parts = ["attn1.to_q", "attn1.to_k", "attn1.to_v"] if layer == "qkv" else [BLOCK_LAYERS[layer]]
    return [f"transformer_blocks.{i}.{part}.{kind}" for part in parts]


def to_transformer(model: Any, space: Space) -> Any:
    """Our DiT as diffusers' DiTTransformer2DModel, with the same weights."""
    from diffusers import DiTTransformer2DModel

    channels, size, _ = space.shape
    depth = len(model.blocks)
    width = model.output.in_features
    patch = round((model.embedding.values / channels) ** 0.5)
    if space.shape[1] != space.shape[2] or size % patch:
        raise UserError(
            f"diffusers' DiT takes squares that the patch divides, and this one has {space.shape} at patch {patch}."
        )
    null = max(NULL_CLASS, space.num_classes)
    weights: dict[str, Tensor] = {}
    for name, value in model.state_dict().items():
        if name == "embedding.linear.weight":
            value = value.reshape(width, patch, patch, channels).permute(0, 3, 1, 2)
        if name == "label_embedding.weight":
            value = torch.cat([value[:-1], value[-1:].expand(null + 1 - space.num_classes, -1)])
        names = their_names(name, depth)
        values = value.chunk(3) if ".qkv." in name else [value] * len(names)
        weights |= dict(zip(names, values, strict=True))
    transformer: Any = DiTTransformer2DModel(
        num_attention_heads=width // model.head_width,
        attention_head_dim=model.head_width,
        in_channels=channels,
        out_channels=2 * channels,
        num_layers=depth,
        sample_size=size,
        patch_size=patch,
        num_embeds_ada_norm=null,
        norm_eps=1e-6,
    )
    transformer.load_state_dict(weights)
    return transformer.eval()


def from_transformer(transformer: Any, model: Any, classes: int) -> dict[str, Tensor]:
    """The weights of a DiTTransformer2DModel, as a state dict for our DiT `model`."""
    theirs = transformer.state_dict()
    weights = {}
    for name in model.state_dict():
        parts = [theirs[key].float() for key in their_names(name, len(model.blocks))]
        if ".qkv." not in name and not all(torch.equal(parts[0], part) for part in parts):
            raise UserError("Its blocks have different time or label embedders, and our DiT has one for all.")
        weights[name] = torch.cat(parts) if ".qkv." in name else parts[0]
    weights["embedding.linear.weight"] = weights["embedding.linear.weight"].permute(0, 2, 3, 1).flatten(1)
    weights["label_embedding.weight"] = weights["label_embedding.weight"][[*range(classes), -1]]
    return weights
