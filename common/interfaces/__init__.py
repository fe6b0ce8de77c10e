"""What scripts and plumbing agree on."""

from common.interfaces.data import (
    Data,
    Example,
    LabelError,
    Unreadable,
    choose_size,
    collate,
    may_pass,
    reason_for,
    too_many,
)
from common.interfaces.models import Batch, Codec, Condition, Denoiser, Generator, Point, Request, Sampling, Space
