"""A path or a Hub id -> a generator, denoiser or autoencoder, ready to use."""

from common.pretrained.finding import locate
from common.pretrained.loader import Pretrained, load, load_architecture, load_student, load_teacher, open_checkpoint
