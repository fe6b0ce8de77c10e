# For train_speedup.py. HSIVI-SM, whose paper has FID 4.17 from another teacher.
teacher: google/ddpm-cifar10-32
recipe: paper
nfe: 10
save_every: 5000
sample_every: 5000
