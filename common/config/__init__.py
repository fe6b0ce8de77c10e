"""Settings: the flags that the scripts share, and where each setting's value comes from."""

from common.config.flags import (
    ConditionConfig,
    DataConfig,
    Fraction,
    ImageConfig,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Precision,
    Range,
    RunConfig,
    Schedule,
    Share,
    TransferConfig,
    ValidationConfig,
)
from common.config.parsing import LAUNCH, parse
from common.config.stored import check_stored, former, from_dict, publishable, read_config
