# For train_speedup.py. HSIVI-SM, whose paper's best FID, 4.17, is with --nfe 15 and another teacher.
teacher: google/ddpm-cifar10-32
recipe: paper
nfe: 10
save_every: 5000
sample_every: 5000
