# For train_dit.py, with --data, and a run of tae_64px.yaml as --vae.
resolution: 64
model: DiT-Mini/1
time_shift: 0.8
max_steps: 1750
