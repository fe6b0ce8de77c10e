"""A path or a Hub id -> a generator, denoiser or autoencoder, ready to use."""

from common.checkpoint import is_ours
from common.pretrained.finding import copy_inputs, locate, locate_input, locate_together
from common.pretrained.loader import Pretrained, load, load_architecture, load_student, load_teacher, open_checkpoint
