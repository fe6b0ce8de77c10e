# For train_tae.py, with --data. docs/results.md has its results.
resolution: 64
latent_noise: 1.0
