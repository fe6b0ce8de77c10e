# For train_get.py. No published figure.
teacher: runs/dit
guidance: 1.5
num_pairs: 1000000
model: GET-B/2
