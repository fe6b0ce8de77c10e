from .asking import (
    choose_inputs as choose_inputs,
    choose_labels as choose_labels,
    held_out_data as held_out_data,
    real_pictures as real_pictures,
    resolve as resolve,
    source_conditions as source_conditions,
    source_data as source_data,
    with_readable_captions as with_readable_captions,
)
from .editing import edit as edit
from .previews import preview as preview, side_by_side as side_by_side
from .sampling import draw as draw, in_units as in_units, pictures as pictures, samples as samples, to_pil as to_pil
