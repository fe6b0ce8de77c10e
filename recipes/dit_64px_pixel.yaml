# For train_dit.py, with --data. Pixels of 64, to compare with dit_64px_latent.yaml.
resolution: 64
model: DiT-Mini/8
max_steps: 1600
