"""Making samples on all processes: from noise, for conditions, or by editing a picture."""

from common.generate.previews import preview, side_by_side
from common.generate.request import PictureFlags, SamplingFlags, resolve
from common.generate.sampling import draw, in_units, pictures, samples, to_pil
