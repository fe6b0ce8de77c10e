"""The checkpoint format. `docs/checkpoints.md` describes it."""

from common.checkpoint.reading import (
    FROZEN,
    Checkpoint,
    Damaged,
    check_space,
    describe_space,
    is_ours,
    open_autoencoder,
    restore_space,
)
from common.checkpoint.writing import (
    Snapshot,
    latest,
    link_folder,
    mark_best,
    pin,
    pin_all,
    prune,
    saved_steps,
    step_folder,
    write,
)
