"""Writing a model's parts. Nothing is left behind unless the files, opened again, give what the model gives."""

import io
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch

from common import files
from common.config import publishable
from common.errors import UserError, brief, require
from common.export import graphs, pipeline
from common.export.graphs import Graph
from common.export.parts import BATCH, TOLERANCE, Export, Part, halves
from common.interfaces import Autoencoder, Denoiser, FlowSampler, Sampling
from common.pretrained import Pretrained


@torch.no_grad()
def write_files(loaded: Pretrained, out: Path) -> list[Path]:
    """Write ONNX or torch.export files. The main one is `out`, and the others have their part's name in theirs."""
    model = loaded.generator()
    space = loaded.space
    output = files.Output(out, "export")
    if not files.can_write(out.parent):
        raise UserError(f"--out: {out.parent} cannot be written.")
    export = None if isinstance(model, Autoencoder) and space.kind == "pictures" else _export_of(loaded)
    parts = export.parts if export else halves(model, space)
    main = "denoiser" if "denoiser" in parts else "generate"
    names = {part: out.name if part == main else f"{out.stem}.{part}{out.suffix}" for part in parts}
    for name in (*names.values(), f"{out.name}.json"):
        replace(output, path=out.parent / name).check()
        weights = out.parent / f"{name}.data"  # ONNX puts a large model's there, in a file without room for a mark
        if weights.exists() and not (out.parent / name).exists():
            replace(output, path=weights).check()
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as folder:
        opened = _write_parts(parts, {part: Path(folder, name) for part, name in names.items()}, output)
        metadata = {"format_version": 1, "shape": list(space.shape), "classes": space.classes}
        if export:
            _require_close(export.error(opened, export.metadata, export.sampling))
            metadata = export.metadata
            if isinstance(model, Denoiser):
                metadata = metadata | noise_levels(model)
        Path(folder, f"{out.name}.json").write_text(json.dumps({"written_by": output.mark, **metadata}) + "\n")
        written = sorted(Path(folder).iterdir())
        for path in written:
            os.replace(path, out.parent / path.name)
    return [out.parent / path.name for path in written]


@torch.no_grad()
def write_pipeline(loaded: Pretrained, folder: Path) -> None:
    """Write into `folder` all that `DiffusionPipeline.from_pretrained` needs."""
    export = _export_of(loaded)
    space = loaded.space
    graphs_folder = folder / "graphs"
    unused = ("denoiser", "decoder") if "generate" in export.parts else ()
    parts = {name: part for name, part in export.parts.items() if name not in unused}
    graphs_folder.mkdir(parents=True)
    paths = {name: graphs_folder / f"{name}.pt2" for name in parts}
    opened = _write_parts(parts, paths, files.Output(folder, "convert", "OUT"))
    _require_close(export.error(opened, export.metadata, export.sampling))
    (graphs_folder / "notes.json").write_text(json.dumps(export.metadata | {"graphs": list(parts)}))
    if space.text:
        files.stage(graphs_folder / "tokenizer", {path.name: publishable(path) for path in space.text.settings_files()})
    shutil.copyfile(graphs.__file__, graphs_folder / "graphs.py")
    shutil.copyfile(pipeline.__file__, folder / "pipeline.py")
    index = {"_class_name": ["pipeline", "GraphPipeline"], "_diffusers_version": diffusers.__version__}
    files.write_json(folder / "model_index.json", index | {"graphs": ["graphs", "Graphs"]})


def _export_of(loaded: Pretrained) -> Export:
    if loaded.space.kind != "pictures" or loaded.generator().reads_data:
        raise UserError(f"{loaded.path} does not make images from noise, so it cannot be exported in this way.")
    return Export(loaded.model, loaded.space)


def _write_parts(parts: Mapping[str, Part], paths: Mapping[str, Path], output: files.Output) -> dict[str, Graph]:
    """Write each part, and check its file at batch sizes 7 and 1. Return the files, opened again as functions."""
    opened = {}
    for name, part in parts.items():
        batches = [[value[:count] for value in part.inputs.values()] for count in (BATCH, 1)]
        expected = [part(*batch) for batch in batches]
        try:
            opened[name] = write(part, paths[name], output)
            results = [opened[name](*batch) for batch in batches]
        except UserError:
            raise
        except Exception as error:  # torch's and ONNX's tracers raise unrelated types
            raise UserError(f"This model's {name} cannot be exported: {brief(error)}") from None
        worst = (torch.cat(results) - torch.cat(expected)).abs().max()
        _require_close(float(worst) / max(1.0, float(expected[0].abs().max())))
    return opened


def write(part: Part, path: Path, output: files.Output) -> Graph:
    """Write a part as .pt2 or .onnx, and return the file, opened again as a function."""
    program = part.program
    names = list(part.inputs)
    if path.suffix.lower() == ".pt2":
        for module in program.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.nodes:
                    node.meta.pop("stack_trace", None)  # it has the paths of our source files
        content = io.BytesIO()  # on a full disk, torch's own writer would abort the process
        torch.export.save(program, content)
        path.write_bytes(content.getbuffer())
        output.mark_zip(path)
        return torch.export.load(path).module()
    converted = torch.onnx.export(program, input_names=names, output_names=[part.output], verbose=False)
    assert converted
    bodies: list[Any] = [converted.model.graph, *converted.model.functions.values()]
    for body in bodies:
        for onnx_node in body.all_nodes():
            onnx_node.metadata_props.clear()  # these have the paths too
    converted.model.producer_name = output.mark
    converted.save(path)
    session = require("onnxruntime", "Checking an export").InferenceSession(path)
    used = {argument.name for argument in session.get_inputs()}

    def run(*given: torch.Tensor) -> torch.Tensor:
        inputs = {name: value.numpy() for name, value in zip(names, given, strict=True) if name in used}
        return torch.from_numpy(session.run(None, inputs)[0])

    return run


def _require_close(error: float) -> None:
    if not error <= TOLERANCE:
        raise UserError(f"The export differs from the model by {error * 127.5:.3g} gray levels, so it was not written.")


def noise_levels(model: Any) -> dict[str, list[float]]:
    """Each (alpha, sigma) of a plain first-order sampler, from noise to the clean sample."""
    if isinstance(model, FlowSampler):
        sampling = model.defaults
        if sampling.sampler == "whitened":  # its few steps suffice only in its own coordinates
            sampling = Sampling(20, sampler="shifted")
        t = torch.tensor(model.times(sampling))
        norm = torch.hypot(1 - t, t)
        alpha, sigma = (1 - t) / norm, t / norm
    else:
        usable = max(1, int((model.signal > 1e-5).sum()))  # a cosine schedule ends with no signal to estimate from
        timesteps = torch.linspace(usable - 1, 0, 51).long()[:-1]
        alphas_cumprod = torch.cat([model.signal[timesteps], torch.ones(1)])
        alpha, sigma = alphas_cumprod.sqrt(), (1 - alphas_cumprod).sqrt()
    return {"alpha": alpha.tolist(), "sigma": sigma.tolist()}
