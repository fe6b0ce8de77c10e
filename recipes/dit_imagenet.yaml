# For train_dit.py. LightningDiT has FID 7.1 for this, with another network and no Muon.
data: imagenet
resolution: 256
vae: stabilityai/sd-vae-ft-ema
model: DiT-XL
flip: true
