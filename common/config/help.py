"""A training script's --help, by topic."""

import argparse
import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from common.config import flags

# A flag that is in none of these is the script's own, or else one of the data.
TOPICS = {
    "to begin with": "data teacher model output_dir max_steps batch_size recipe config",
    "the method": "",
    "data": "",
    "conditions": "text_encoder caption_column caption_length condition_data condition_kind",
    "resuming and fine-tuning": "stop_at new_data branch_from init_from lora label_factor script",
    "optimizer": "seed epochs optimizer lr min_lr lr_schedule lr_period lr_factor warmup_steps beta1 beta2 momentum "
    "adamw_factor weight_decay max_grad_norm ema_decay",
    "logs, checkpoints and scores": "log_every sample_every val_data eval_every save_every keep keep_every "
    "log_with fid_every fid_num fid_ref features inception_file",
    "this machine": "mixed_precision compile gradient_accumulation_steps gradient_checkpointing num_workers threads",
}
# What a conversion or a run records of itself. These are not shown.
RECORDS = (
    "first_shape", "time_divisor", "time_scale", "guided_channels", "steps", "spacing", "held_out", "warm_again",
    "chosen",
)  # fmt: skip


def help_text(cls: Any, defaults: Mapping[str, Any]) -> str:
    description, docstrings = inspect.getdoc(inspect.getmodule(cls)), _docstrings(cls)
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--FLAG VALUE ...]", description=description, add_help=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    groups = {topic: parser.add_argument_group(topic) for topic in TOPICS}
    order = " ".join(TOPICS.values()).split()
    shown = [field for field in dataclasses.fields(cls) if field.name not in RECORDS]
    for field in sorted(shown, key=lambda field: order.index(field.name) if field.name in order else len(order)):
        name, default = field.name, defaults.get(field.name)
        text = docstrings.get(name, "") + ("" if default in (None, "", ()) else f" Default: {default}.")
        text = text.replace("%", "%%")
        group = groups[_topic(name)]
        if "bool" in str(field.type):
            group.add_argument(f"--{name}", f"--no_{name}", action="store_true", help=text)
        else:
            group.add_argument(f"--{name}", metavar="|".join(map(str, _choices(field.type))) or "X", help=text)
    return parser.format_help()


def _docstrings(cls: type) -> dict[str, str]:
    """The string under each field, in the class and its bases."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for line, below in itertools.pairwise(definition.body):
            if isinstance(line, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[ast.unparse(line.target)] = ast.literal_eval(below.value)
    return found


def _choices(kind: Any) -> list[Any]:
    return (
        list(get_args(kind)) if get_origin(kind) is Literal else [c for each in get_args(kind) for c in _choices(each)]
    )


def _topic(name: str) -> str:
    listed = (topic for topic, names in TOPICS.items() if name in names.split())
    return next(listed, "data" if hasattr(flags.DataConfig, name) else "the method")
