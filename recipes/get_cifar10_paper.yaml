# For train_get.py. The GET paper has FID 7.39 for this, without classes, from EDM's network: a better teacher.
teacher: google/ddpm-cifar10-32
num_pairs: 1000000
model: GET-B/2
recipe: paper
max_steps: 800000
save_every: 10000
sample_every: 10000
eval_every: 10000
