# For train_dit.py. No published figure.
data: uoft-cs/cifar10
model: DiT-S
flip: true
