"""Any model of images to diffusers' layout, and the paper's DiT from it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import checkpoint, files, migration, pretrained, privacy
from common.codecs import Pixels
from common.config import publishable
from common.convert import targets
from common.diffusers_models import load, require_all
from common.errors import UserError, brief, notice
from common.interfaces import Codec, Source, Space

NULL_CLASS = 1000  # where DiTPipeline looks for it
NOTES = "generative_scripts.json"  # what diffusers has no place for: the classes, and how the data was read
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
    """As a DiTPipeline if it fits one, and otherwise as a pipeline of graphs, beside any parts that diffusers has."""
    from common.convert import card
    from common.export.writing import write_pipeline

    loaded = pretrained.load(source, script=script, device="cpu")
    space = loaded.space
    has_counterpart = _has_counterpart(loaded.model, space)
    usage = []
    with files.atomic(out) as partial:
        if has_counterpart:
            _write_own_classes(loaded, partial)
        if (partial / "model_index.json").exists():
            usage.append(card.DIT_PIPELINE_USAGE)
        elif space.kind == "pictures" or not has_counterpart:
            write_pipeline(loaded, partial)
            usage.append(card.graph_pipeline_usage(space))
        if has_counterpart and not (loaded.path / "autoencoder").is_dir():
            usage.append(card.TRANSFORMER_USAGE)
        card.write_card(loaded, partial, usage)


def _has_counterpart(model: Any, space: Space) -> bool:
    """Whether diffusers' own DiT is the same network."""
    cfg, network = getattr(model, "cfg", None), getattr(model, "network", None)
    if not (cfg and network and type(network).__name__ == "DiT" and cfg.recipe == "paper" and space.kind != "beatmaps"):
        return False
    is_square = space.shape[1] == space.shape[2] and space.shape[1] % network.embedding.patch == 0
    return is_square and not (cfg.qk_norm or space.conditioned) and getattr(cfg, "time_divisor", 127) == 127


def _write_own_classes(loaded: pretrained.Pretrained, folder: Path) -> None:
    import diffusers

    cfg, space = loaded.model.cfg, loaded.space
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
    files.write_json(folder / NOTES, {"format_version": 1, "space": described, "licences": space.licences})
    for path in [*folder.rglob("*config.json"), *folder.glob("model_index.json")]:
        if isinstance(text := publishable(path), bytes):
            path.write_bytes(text)


def _fits_pipeline(autoencoder: Path, space: Space) -> bool:
    """DiTPipeline ignores an autoencoder's shift, and has room for 1,000 classes."""
    config = files.read_json(autoencoder / "config.json") if autoencoder.is_dir() else {}
    plain = not any(config.get(key) for key in ("shift_factor", "latents_mean", "latents_std"))
    return config.get("_class_name") == "AutoencoderKL" and plain and space.num_classes <= NULL_CLASS


def bring_in(source: str, out: Path, scratch: Path, vae: str = "") -> None:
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
    config, schedule = transformer.config, files.read_json(folder / "scheduler" / "scheduler_config.json")
    expected = {"num_train_timesteps": 1000, "prediction_type": "epsilon", "beta_start": 1e-4, "beta_end": 0.02}
    kinds = {theirs: ours for ours, theirs in SCHEDULES.items()}
    if (
        any(schedule.get(key, value) != value for key, value in expected.items())
        or schedule.get("beta_schedule") not in kinds
    ):
        raise UserError(f"{source} does not use the paper's noise prediction with its linear or cosine schedule.")
    if (
        config.out_channels != 2 * config.in_channels
        or config.activation_fn != "gelu-approximate"
        or not config.attention_bias
    ):
        raise UserError(
            f"{source} is not the paper's DiT, which has a learned variance, tanh-GELU and attention biases."
        )

    if config.norm_elementwise_affine or config.norm_eps > 1e-5:
        raise UserError(
            f"{source} has norms with a learned scale or a norm_eps above 1e-5, and our DiT's have neither."
        )
    codec: Codec = Pixels((config.in_channels, config.sample_size, config.sample_size))
    if (folder / "vae").is_dir():
        own = files.read_json(scratch / "config.json")
        side = config.sample_size * 2 ** (len(own["block_out_channels"]) - 1)
        autoencoder = pretrained.locate(vae, "--vae") if vae else scratch
        codec = checkpoint.open_autoencoder(autoencoder, (own["in_channels"], side, side))
    elif vae:
        raise UserError(f"--vae takes the place of a pipeline's own, and {source} has none. Leave it out.")
    index = files.read_json(folder / "model_index.json") if (folder / "model_index.json").is_file() else {}
    space = Space(codec, [(index.get("id2label") or {}).get(str(i), str(i)) for i in range(config.num_embeds_ada_norm)])
    if notes := files.read_json(folder / NOTES) if (folder / NOTES).is_file() else {}:
        ours = migration.space(notes["space"])
        codec = codec if (folder / "vae").is_dir() else checkpoint.restore_space(ours, folder, (), "cpu").codec
        space = Space(codec, ours["classes"], ours["class_counts"], Source.restore(ours["source"]))

    heads = config.num_attention_heads
    name = targets.dit_name(config.num_layers, heads * config.attention_head_dim, heads, config.patch_size)
    if released := name == "DiT-XL/2" and space.num_classes == 1000 and not notes:
        notice(
            f"{source} is taken for DiT's released weights, whose time embedding divides by 128 and not diffusers' 127."
        )
    settings: dict[str, Any] = {"recipe": "paper", "model": name, "beta_schedule": kinds[schedule["beta_schedule"]]}
    settings["time_divisor"] = 128 if notes.get("time_divisor") == 128 else 127
    settings |= targets.PAPERS["dit"] if released else {}
    weights = from_transformer(
        transformer, targets.empty_network("train_dit.py", settings, space)[1], space.num_classes
    )
    space.licences = sorted(
        {*notes.get("licences", []), *privacy.licences_of_card(folder), *[privacy.DIT_LICENCE] * released}
    )
    targets.write(out, "train_dit.py", settings, space, weights)


def their_names(name: str, depth: int) -> list[str]:
    """Where one of our tensors lies in diffusers' model: in one place, in every block, or split into q, k and v."""
    layer, kind = name.rsplit(".", 1)
    if layer in LAYERS:
        return [f"{LAYERS[layer]}.{kind}"]
    if layer in SHARED_LAYERS:
        return [f"transformer_blocks.{i}.{SHARED_LAYERS[layer]}.{kind}" for i in range(depth)]
    _, i, layer = layer.split(".", 2)
    return [
        f"transformer_blocks.{i}.{part}.{kind}"
        for part in ([f"attn1.to_{x}" for x in "qkv"] if layer == "qkv" else [BLOCK_LAYERS[layer]])
    ]


def to_transformer(model: Any, space: Space) -> Any:
    from diffusers import DiTTransformer2DModel

    channels, size, _ = space.shape
    depth, width, patch = len(model.blocks), model.output.in_features, round((model.embedding.values / channels) ** 0.5)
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
        weights |= dict(zip(names, value.chunk(3) if ".qkv." in name else [value] * len(names), strict=True))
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
    theirs, weights = transformer.state_dict(), {}
    for name in model.state_dict():
        parts = [theirs[each].float() for each in their_names(name, len(model.blocks))]
        if ".qkv." not in name and not all(torch.equal(parts[0], part) for part in parts):
            raise UserError("Its blocks have different time or label embedders, and our DiT has one for all.")
        weights[name] = torch.cat(parts) if ".qkv." in name else parts[0]
    weights["embedding.linear.weight"] = weights["embedding.linear.weight"].permute(0, 2, 3, 1).flatten(1)
    weights["label_embedding.weight"] = weights["label_embedding.weight"][[*range(classes), -1]]
    return weights
