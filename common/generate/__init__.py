"""Making samples on all processes: from noise, for conditions, or by editing a picture."""

from common.generate.request import PictureFlags, SamplingFlags, resolve
from common.generate.sampling import draw, in_units, pictures, preview, samples, side_by_side, to_pil
