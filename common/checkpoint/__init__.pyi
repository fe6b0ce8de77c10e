from .reading import (
    FROZEN as FROZEN,
    Checkpoint as Checkpoint,
    Damaged as Damaged,
    check_space as check_space,
    describe_space as describe_space,
    is_ours as is_ours,
    open_autoencoder as open_autoencoder,
    restore_space as restore_space,
)
from .series import (
    latest as latest,
    link_folder as link_folder,
    mark_best as mark_best,
    pin as pin,
    prune as prune,
    saved_steps as saved_steps,
    step_folder as step_folder,
)
from .writing import Snapshot as Snapshot, write as write
