"""Making samples on all processes: from noise, for conditions, or by editing an image."""

from common.generate.request import ImageFlags, SamplingFlags, resolve
from common.generate.sampling import image_batches, in_units, preview, samples, side_by_side, to_pil, to_uint8
