# For train_tae.py. The published model. The batch size and the length are our guess.
data: imagenet-{0000..1023}.tar
val_data: imagenet/val
model: tae_patch16_vocab64_px256
recipe: paper
batch_size: 256
max_steps: 500000
lr_period: 450000
save_every: 5000
sample_every: 5000
eval_every: 10000
