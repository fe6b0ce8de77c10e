# For train_speedup.py. One step by SiD, whose paper has FID 1.92 from a better teacher and a far longer run.
teacher: google/ddpm-cifar10-32
nfe: 1
batch_size: 256
max_steps: 50000
save_every: 5000
sample_every: 5000
