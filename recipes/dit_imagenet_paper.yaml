# For train_dit.py. The DiT paper has FID 19.5 for this, with 250 DDPM steps and no guidance.
data: imagenet
resolution: 256
vae: stabilityai/sd-vae-ft-mse
model: DiT-XL/2
recipe: paper
batch_size: 256
max_steps: 400000
save_every: 5000
sample_every: 5000
