"""Imported by the server from which test commands are forked, so that none of them pays for a first use."""

import contextlib
import gc
import importlib
import io

import torch
from matplotlib.figure import Figure
from PIL import Image

for name in (
    "common.run", "common.run.restoring", "common.data.layouts", "common.generate.editing", "common.evaluation.scoring",
    "common.data.decoding", "common.data.latents", "common.evaluation.protocols",
    "common.data.pairs", "common.export.writing", "torch._dynamo", "torch.export._trace", "torchvision",
    "torch.distributed.fsdp", "diffusers.schedulers.scheduling_ddpm", "diffusers.models.unets.unet_2d",
    "transformers.models.t5.modeling_t5", "transformers.models.auto.tokenization_auto", "datasets", "webdataset",
    "slider", "pytest", "cleanfid.inception_torchscript",
):  # fmt: skip
    with contextlib.suppress(ImportError):  # torch-xla's environment has only some
        importlib.import_module(name)

Image.init()
figure = Figure()
figure.add_subplot(xlabel="step").plot([1, 2], [1, 2])
figure.savefig(io.BytesIO(), format="png")
importlib.import_module("common.layers").count_flops(lambda: torch.ones(1) + 1)
gc.freeze()  # or each fork's first collection would copy every page
