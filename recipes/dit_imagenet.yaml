# For train_dit.py. LightningDiT has an unguided FID of 7.1 after as many epochs, with another network, AdamW and a batch of 1,024.
data: imagenet
resolution: 256
vae: stabilityai/sd-vae-ft-ema
model: DiT-XL
flip: true
