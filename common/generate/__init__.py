"""Making samples on all processes: from noise, for conditions, or by editing a picture."""

from common.generate.asking import choose_inputs, choose_labels, resolve, source_conditions, source_data
from common.generate.editing import edit
from common.generate.previews import preview, side_by_side
from common.generate.sampling import draw, in_units, pictures, samples, to_pil
