# For train_get.py. The GET paper has FID 7.39, from its own teacher.
teacher: google/ddpm-cifar10-32
num_pairs: 1000000
model: GET-B/2
recipe: paper
max_steps: 800000
save_every: 10000
sample_every: 10000
eval_every: 10000
