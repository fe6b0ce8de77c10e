"""A baseline: diffusers' UNet, trained as that library's unconditional example does, with classes and its EMA.

python -m benchmarks.unet --output_dir runs/unet --max_steps 5000 --widths 32 64 64

It reads its images from memory, and saves a pipeline that `common.sample` and `common.eval_fid` open.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
import tyro
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel

from common import backend, open_data
from common.config import DataConfig
from common.data.loader import indices


def train(
    output_dir: Path,
    max_steps: int,
    data: str = "",
    widths: tuple[int, ...] = (128, 128, 256, 256, 512, 512),
    layers: int = 2,
    lr: float = 1e-4,
    batch_size: int = 16,
    warmup_steps: int = 500,
    seed: int = 0,
    threads: int | None = None,
) -> None:
    """The defaults are the example's.

    The last level but one has attention, or of three levels the last. The precision is the one that our scripts pick.
    """
    device, dataset = backend.connect("auto", threads).device, open_data(DataConfig(data=data))
    read = [batch for _, batch in dataset.shares(1000) if batch]
    images, labels = torch.cat([batch.x for batch in read]), torch.cat([batch.labels for batch in read])
    channels, size, _ = dataset.space.shape
    kinds = ["Attn" if level == max(2, len(widths) - 2) else "" for level in range(len(widths))]
    torch.manual_seed(seed)
    model = UNet2DModel(
        size, channels, channels, block_out_channels=widths, layers_per_block=layers,
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds], num_class_embeds=dataset.space.num_classes,
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)], norm_num_groups=min(32, widths[0] // 2),
    ).to(device)  # fmt: skip
    noising, ema = DDPMScheduler(), EMAModel(model.parameters(), use_ema_warmup=True, power=0.75)
    optimizer = torch.optim.AdamW(model.parameters(), lr, (0.95, 0.999), weight_decay=1e-6, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, warmup_steps, max_steps)

    for step in range(max_steps):
        rows = indices(seed, len(images), step * batch_size, batch_size)
        x = images[rows].to(device) / 127.5 - 1
        noise, t = torch.randn_like(x), torch.randint(1000, (batch_size,), device=device)
        with backend.autocast():
            predicted = model(noising.add_noise(x, noise, t), t, labels[rows].to(device)).sample
        F.mse_loss(predicted.float(), noise).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        ema.step(model.parameters())
    ema.copy_to(model.parameters())
    DDPMPipeline(model, noising).save_pretrained(output_dir)


if __name__ == "__main__":
    tyro.cli(train, use_underscores=True)
