"""The versions of the rules for reading data. A run keeps the version that it began under, as --data_rules."""

from typing import NamedTuple


class Rules(NamedTuple):
    """Today's. Each switch is off in the versions from before it."""

    version: int = 3
    split_words: bool = True  # a split may be named by any word of a path or an array, and not only by a top folder
    listed_labels: bool = True  # labels come from tables, from any array or key, and may be words
    natural_order: bool = True  # class 9 comes before class 10
    storage_folders: bool = True  # folders that only group numbered files are no classes
    masks_apart: bool = True  # masks beside the pictures are left out
    one_scale: bool = True  # pictures of more than 8 bits share a black and a white
    true_colours: bool = True  # colour profiles, the low byte of colour, and what a PNG records after its pixels
    checked_layouts: bool = True  # an unsorted shard is refused, and k-space with its coils last is skipped
    lenient_maps: bool = True  # .olz archives, maps without a first line, and sliders without a length are read
    any_table: bool = True  # more tables and caption files are found, and those that could be misread are refused
    checked_values: bool = True  # so are arrays with fill values, and a picture as its own conditioning image


RULES = {1: Rules(1, *[False] * 11), 2: Rules(2, any_table=False, checked_values=False), 3: Rules()}
