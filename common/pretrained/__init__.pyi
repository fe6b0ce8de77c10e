from .finding import (
    is_ours as is_ours,
    locate as locate,
    locate_input as locate_input,
    locate_together as locate_together,
)
from .loader import (
    Pretrained as Pretrained,
    load as load,
    load_architecture as load_architecture,
    load_student as load_student,
    load_teacher as load_teacher,
    open_checkpoint as open_checkpoint,
)
