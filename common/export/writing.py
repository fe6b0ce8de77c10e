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
    """ONNX or torch.export files. The main one is `out`, and the others have their part's name before the suffix."""
    model, space, output = loaded.generator(), loaded.space, files.Output(out, "export")
    if not files.can_write(out.parent):
        raise UserError(f"--out: {out.parent} cannot be written.")
    export = None if isinstance(model, Autoencoder) and space.kind == "pictures" else _export_of(loaded)
    parts = export.parts if export else halves(model, space)
    main = "denoiser" if "denoiser" in parts else "generate"
    names = {part: out.name if part == main else f"{out.stem}.{part}{out.suffix}" for part in parts}
    for name in (*names.values(), f"{out.name}.json"):
        replace(output, path=out.parent / name).check()
        if (weights := out.parent / f"{name}.data").exists() and not (out.parent / name).exists():
            replace(output, path=weights).check()  # where ONNX puts a large model's, which has no room for a mark
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as folder:
        opened = _write_parts(parts, {part: Path(folder, name) for part, name in names.items()}, output)
        notes = {"format_version": 1, "shape": list(space.shape), "classes": space.classes}
        if export:
            _require_close(export.error(opened, export.notes, export.sampling))
            notes = export.notes | (noise_levels(model) if isinstance(model, Denoiser) else {})
        Path(folder, f"{out.name}.json").write_text(json.dumps({"written_by": output.mark, **notes}) + "\n")
        written = sorted(Path(folder).iterdir())
        for path in written:
            os.replace(path, out.parent / path.name)
    return [out.parent / path.name for path in written]


@torch.no_grad()
def write_pipeline(loaded: Pretrained, folder: Path) -> None:
    """What `DiffusionPipeline.from_pretrained` needs, into `folder`."""
    export, space, inner = _export_of(loaded), loaded.space, folder / "graphs"
    unused = ("denoiser", "decoder") if "generate" in export.parts else ()
    parts = {name: part for name, part in export.parts.items() if name not in unused}
    inner.mkdir(parents=True)
    paths = {name: inner / f"{name}.pt2" for name in parts}
    opened = _write_parts(parts, paths, files.Output(folder, "convert", "OUT"))
    _require_close(export.error(opened, export.notes, export.sampling))
    (inner / "notes.json").write_text(json.dumps(export.notes | {"graphs": list(parts)}))
    if space.text:
        files.stage(inner / "tokenizer", {path.name: publishable(path) for path in space.text.settings_files()})
    shutil.copyfile(graphs.__file__, inner / "graphs.py")
    shutil.copyfile(pipeline.__file__, folder / "pipeline.py")
    index = {"_class_name": ["pipeline", "GraphPipeline"], "_diffusers_version": diffusers.__version__}
    files.write_json(folder / "model_index.json", index | {"graphs": ["graphs", "Graphs"]})


def _export_of(loaded: Pretrained) -> Export:
    if loaded.space.kind != "pictures" or loaded.generator().reads_data:
        raise UserError(f"{loaded.path} does not make images from noise, so it cannot be exported in this way.")
    return Export(loaded.model, loaded.space)


def _write_parts(parts: Mapping[str, Part], paths: Mapping[str, Path], output: files.Output) -> dict[str, Graph]:
    """Each is tried at batch 1 and 7."""
    opened = {}
    for name, part in parts.items():
        batches = [[value[:count] for value in part.inputs.values()] for count in (BATCH, 1)]
        expected = [part(*batch) for batch in batches]
        try:
            opened[name] = write(part, paths[name], output)
            made = [opened[name](*batch) for batch in batches]
        except UserError:
            raise
        except Exception as error:  # torch's and ONNX's tracers raise unrelated types
            raise UserError(f"This model's {name} cannot be exported: {brief(error)}") from None
        worst = (torch.cat(made) - torch.cat(expected)).abs().max()
        _require_close(float(worst) / max(1.0, float(expected[0].abs().max())))
    return opened


def write(part: Part, path: Path, output: files.Output) -> Graph:
    """Returns the file, opened again as a function."""
    program, names = part.program, list(part.inputs)
    if path.suffix.lower() == ".pt2":
        for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)):
            for node in graph.nodes:
                node.meta.pop("stack_trace", None)  # it has the paths of our source files
        torch.export.save(program, content := io.BytesIO())  # on a full disk, its own writer would abort the process
        path.write_bytes(content.getbuffer())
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
    used = {each.name for each in session.get_inputs()}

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
        plain = model.defaults.sampler != "whitened"  # whose few steps suffice only in its own frame
        t = torch.tensor(model.times(model.defaults if plain else Sampling(20, sampler="shifted")))
        alpha, sigma = (part / torch.hypot(1 - t, t) for part in (1 - t, t))
    else:
        usable = max(1, int((model.signal > 1e-5).sum()))  # a cosine schedule ends with no signal to estimate from
        signal = torch.cat([model.signal[torch.linspace(usable - 1, 0, 51).long()[:-1]], torch.ones(1)])
        alpha, sigma = signal.sqrt(), (1 - signal).sqrt()
    return {"alpha": alpha.tolist(), "sigma": sigma.tolist()}
