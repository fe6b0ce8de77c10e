"""A path or a Hub id -> a generator, denoiser or autoencoder, ready to use."""

from common.pretrained.loader import Pretrained, load, load_architecture, load_teacher, locate, open_checkpoint
