# For train_tae.py. No published figure.
data: uoft-cs/cifar10
patch_size: 8
latent_dim: 32
lr: 3.0e-3
batch_size: 256
max_steps: 50000
