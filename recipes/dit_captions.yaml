# For train_dit.py, with --data. Text to image on a few thousand small captioned images. docs/conditions.md has its samples.
text_encoder: google/flan-t5-small
resolution: 48
model: DiT-6x192x3/8
batch_size: 48
max_steps: 3000
guidance: 2.5
