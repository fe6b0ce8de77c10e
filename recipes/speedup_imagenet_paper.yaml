# For train_speedup.py. HSIVI-SM. No published figure.
teacher: runs/dit
recipe: paper
nfe: 10
guidance: 1.5
save_every: 5000
sample_every: 5000
