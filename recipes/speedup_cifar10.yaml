# For train_speedup.py. One step by SiD, whose paper has FID 1.92 from EDM's network and 30 times as many samples.
# That checkpoint has alpha = 1.2 in its loss, and ours has 1.
teacher: google/ddpm-cifar10-32
nfe: 1
batch_size: 256
max_steps: 50000
save_every: 5000
sample_every: 5000
