"""Write a model as ONNX or as a torch.export program, which runs with none of our code and at any batch size.

python -m common.export runs/speedup --out model.onnx
"""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch import Tensor, nn

from common import backend, files, pretrained
from common.codecs import Latents
from common.config import parse
from common.errors import UserError, brief, notice, require
from common.interfaces import Batch, Denoiser, Sampling, Space
from common.rng import Rng

_TOLERANCE = 2 / 255  # one gray level, in [-1, 1]


@dataclass
class Config:
    source: tyro.conf.Positional[str]
    """A run, a checkpoint, a diffusers pipeline, or a Hub id."""
    out: str
    """x.onnx or x.pt2. Further parts are written beside it, as in x.decoder.onnx."""
    weights: Literal["ema", "raw"] = "ema"
    """Which of the checkpoint's weights to use."""
    script: tuple[str, ...] = ()
    """Files to rebuild the model from, in place of the scripts of the same names."""


class Part(nn.Module):
    """One file: a function of some modules. `inputs` has an example of each argument, by name, for a batch of 7."""

    def __init__(
        self, function: Callable[..., Tensor], output: str, modules: list[nn.Module], **inputs: Tensor
    ) -> None:
        super().__init__()
        self.function, self.output, self.inputs, self.used = function, output, inputs, nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class _Supplied(Rng):
    """Gives a sampler the noise of its later steps from `given`. Other draws, as of GET's start, are fixed."""

    def __init__(self, given: list[Tensor], first: Tensor, fixed: dict[tuple[int, ...], Tensor]) -> None:
        super().__init__(0, "sample")
        self.given, self.first, self.fixed = given, first, fixed

    def normal(self, *shape: int) -> Tensor:
        if shape == self.first.shape[1:]:  # a draw beyond those given follows the last step, and is not used
            return self.given.pop(0) if self.given else self.first
        if shape not in self.fixed:
            notice("This model's start state is random. The export has one fixed draw of it.")
            self.fixed[shape] = super().normal(*shape)
        return self.fixed[shape].expand(self.first.shape[0], *shape)


def find_parts(model: Any, space: Space) -> dict[str, Part]:
    """By what each file's name has before its suffix."""
    codec, rng = space.codec, Rng(0, "export", positions=range(7))
    if space.conditioned or space.kind != "pictures":
        raise UserError("Only models of pictures, with classes or without any condition, can be exported.")
    autoencoder = [codec.model] if isinstance(codec, Latents) else []
    noise, labels = rng.normal(*space.shape), torch.arange(7) % max(1, space.num_classes)

    def decode(x: Tensor) -> Tensor:
        return codec.decode(x).clamp(-1, 1)

    if hasattr(model, "encode"):
        images = noise.tanh()
        decoder = Part(lambda z: model.decode(z).clamp(-1, 1), "images", [model], latents=model.encode(images))
        return {".encoder": Part(model.encode, "latents", [model], images=images), ".decoder": decoder}
    if hasattr(model, "denoise"):
        signal = model.signal[torch.linspace(0, len(model.signal) * 0.8, 7).long()]
        inputs = {"x": noise, "alpha": signal.sqrt(), "sigma": (1 - signal).sqrt(), "labels": labels}
        decoders = {".decoder": Part(decode, "images", autoencoder, latents=noise)} if autoencoder else {}
        return {"": Part(model.denoise, "clean", [model], **inputs), **decoders}
    fixed: dict[tuple[int, ...], Tensor] = {}

    def generate(noise: Tensor, labels: Tensor, *later: Tensor) -> Tensor:
        batch = Batch(noise, labels, noise.new_zeros(noise.shape[0], 0))
        return decode(model.generate(noise, batch, _Supplied(list(later), noise, fixed), model.defaults))

    later = {f"noise_{step}": rng.normal(*space.shape) for step in range(2, getattr(model, "nfe", 1) + 1)}
    return {"": Part(generate, "images", [model, *autoencoder], noise=noise, labels=labels, **later)}


def noise_levels(model: Any) -> dict[str, list[float]]:
    """Each (alpha, sigma) at which a denoiser's sampler stands, from noise to the clean sample."""
    if hasattr(model, "times"):
        plain = model.defaults.sampler != "whitened"  # whose few steps suffice only in its own frame
        t = torch.tensor(model.times(model.defaults if plain else Sampling(20, sampler="shifted")))
        alpha, sigma = (part / torch.hypot(1 - t, t) for part in (1 - t, t))
    else:
        usable = max(1, int((model.signal > 1e-5).sum()))  # a cosine schedule ends with no signal to estimate from
        signal = torch.cat([model.signal[torch.linspace(usable - 1, 0, 51).long()[:-1]], torch.ones(1)])
        alpha, sigma = signal.sqrt(), (1 - signal).sqrt()
    return {"alpha": alpha.tolist(), "sigma": sigma.tolist()}


def write(part: Part, path: Path, output: files.Output) -> Callable[..., Tensor]:
    """Returns the file, opened again as a function."""
    inputs, names = tuple(part.inputs.values()), list(part.inputs)
    sizes = (tuple({0: torch.export.Dim.AUTO} for _ in inputs),)
    program = torch.export.export(part, inputs, dynamic_shapes=sizes)
    if path.suffix.lower() == ".pt2":
        for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)):
            for node in graph.nodes:
                node.meta.pop("stack_trace", None)  # it has the paths of our source files
        program.example_inputs = None  # they would be pickled
        torch.export.save(program, path)
        output.mark_zip(path)
        return torch.export.load(path).module()
    converted = torch.onnx.export(program, input_names=names, output_names=[part.output], verbose=False)
    assert converted
    bodies: list[Any] = [converted.model.graph, *converted.model.functions.values()]
    for body in bodies:
        for each in body.all_nodes():
            each.metadata_props.clear()  # likewise
    converted.model.producer_name = output.mark
    converted.save(path)
    session = require("onnxruntime", "Checking an export").InferenceSession(path)
    return lambda *given: torch.from_numpy(
        session.run(None, {name: value.numpy() for name, value in zip(names, given, strict=True)})[0]
    )


@torch.no_grad()
def export(loaded: pretrained.Pretrained, out: Path) -> list[Path]:
    """Nothing is left behind unless every part gives the original's values at batch 1 and 7."""
    model, space = loaded.generator(), loaded.space
    if not files.can_write(out.parent):
        raise UserError(f"--out: {out.parent} cannot be written.")
    parts, output = find_parts(model, space), files.Output(out, "export")
    parts = {f"{out.stem}{name}{out.suffix}": part for name, part in parts.items()}
    for name in (*parts, f"{out.name}.json"):
        replace(output, path=out.parent / name).check()
        if (weights := out.parent / f"{name}.data").exists() and not (out.parent / name).exists():
            replace(output, path=weights).check()  # where ONNX puts a large model's, which has no room for a mark
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as folder:
        for name, part in parts.items():
            batches = [[value[:count] for value in part.inputs.values()] for count in (7, 1)]
            expected = [part(*batch) for batch in batches]
            try:
                exported = write(part, Path(folder, name), output)
                errors = [
                    (exported(*batch) - wanted).abs().max() for batch, wanted in zip(batches, expected, strict=True)
                ]
            except UserError:
                raise
            except Exception as error:  # torch's and ONNX's tracers raise unrelated types
                raise UserError(f"{loaded.path} cannot be exported: {brief(error)}") from None
            if not max(errors) <= _TOLERANCE * max(1.0, float(expected[0].abs().max())):
                raise UserError(
                    f"The export of {loaded.path} differs from it by {max(errors):.3g}, so it was not written."
                )
        notes = {"format_version": 1, "shape": list(space.shape), "classes": space.classes}
        notes |= noise_levels(model) if isinstance(model, Denoiser) else {}
        Path(folder, f"{out.name}.json").write_text(json.dumps({"written_by": output.mark, **notes}) + "\n")
        written = sorted(Path(folder).iterdir())
        for path in written:
            os.replace(path, out.parent / path.name)
    return [out.parent / path.name for path in written]


@backend.command
def main() -> None:
    cfg = parse(Config)
    out = Path(cfg.out)
    if out.suffix.lower() not in (".onnx", ".pt2"):
        raise UserError(f"--out {out} must end in .onnx or .pt2.")
    for module in ("onnxscript", "onnxruntime") if out.suffix.lower() == ".onnx" else ():
        require(module, "--out x.onnx")
    loaded = pretrained.load(cfg.source, weights=cfg.weights, script=cfg.script, device="cpu")
    print(f"Wrote and checked {', '.join(map(str, export(loaded, out)))}.")


if __name__ == "__main__":
    main()
