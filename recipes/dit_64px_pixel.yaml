# For train_dit.py, with --data. The baseline for dit_64px_latent.yaml, in the same time.
resolution: 64
model: DiT-Mini/8
max_steps: 1600
