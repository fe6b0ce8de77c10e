# For train_dit.py: SiT's network, target and optimizer, as a baseline. SiT's training times are uniform, and ours are not.
network: paper
qk_norm: false
prediction: velocity
time_shift: 0
sampler: sde
flip: true
augment: 0
dropout: 0
optimizer: adamw
lr: 1e-4
lr_schedule: constant
warmup_steps: 0
beta2: 0.999
weight_decay: 0
max_grad_norm: 0
