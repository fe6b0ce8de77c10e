# For train_dit.py, with --data: text to image on a few thousand captioned images. docs/conditions.md has its samples.
text_encoder: google/flan-t5-small
resolution: 48
model: DiT-6x192x3/8
batch_size: 48
max_steps: 4000
guidance: 2.0
