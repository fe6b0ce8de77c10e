# For train_tae.py, with --data.
resolution: 64
latent_noise: 1.0
