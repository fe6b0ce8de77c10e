from . import layers as layers
from .checkpoint import Checkpoint as Checkpoint
from .codecs import psnr as psnr
from .config import TransferConfig as TransferConfig, parse as parse
from .data import Data as Data, open_data as open_data
from .data.latents import encode_data as encode_data
from .data.pairs import check_pairs as check_pairs, make_pairs as make_pairs, open_pairs as open_pairs
from .data.recorded import real_pictures as real_pictures, source_conditions as source_conditions
from .data.validation import hold_out as hold_out
from .evaluation.features import Features as Features, load_features as load_features
from .generate import resolve as resolve
from .logs import exact_mean as exact_mean
from .lora import add_lora as add_lora
from .optim import EMA as EMA, learning_rate as learning_rate, make_optimizer as make_optimizer
from .pretrained import (
    Pretrained as Pretrained,
    load_architecture as load_architecture,
    load_student as load_student,
    load_teacher as load_teacher,
)
from .rng import Rng as Rng
from .run import Run as Run
from .run.restoring import fresh_tensors as fresh_tensors
from .schedulers import (
    SAMPLERS as SAMPLERS,
    ddpm_betas as ddpm_betas,
    nearest_timestep as nearest_timestep,
    run_scheduler as run_scheduler,
)
