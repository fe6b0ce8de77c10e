"""A training script's --help, by topic."""

import argparse
import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from common.config.flags import DataConfig, flag_names

# A flag that is not listed goes under "data" if DataConfig has it, and otherwise under "the method".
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
    "chosen", "augment_factor",
)  # fmt: skip


def help_text(cls: Any, defaults: Mapping[str, Any]) -> str:
    """The script's docstring, and then the flags of `cls` by topic, each with its value in `defaults`."""
    docstrings = _docstrings(cls)
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--FLAG VALUE ...]", description=inspect.getdoc(inspect.getmodule(cls)), add_help=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    groups = {topic: parser.add_argument_group(topic) for topic in TOPICS}
    order = " ".join(TOPICS.values()).split()
    shown = [field for field in dataclasses.fields(cls) if field.name not in RECORDS]
    for field in sorted(shown, key=lambda field: order.index(field.name) if field.name in order else len(order)):
        name = field.name
        text = docstrings.get(name, "")
        if defaults.get(name) not in (None, "", ()):
            text += f" Default: {defaults[name]}."
        text = text.replace("%", "%%")
        group = groups[_topic(name)]
        if "bool" in str(field.type):
            group.add_argument(f"--{name}", f"--no_{name}", action="store_true", help=text)
        else:
            group.add_argument(f"--{name}", metavar="|".join(map(str, _choices(field.type))) or "X", help=text)
    return parser.format_help()


def _docstrings(cls: type) -> dict[str, str]:
    """The string under each field, in the class and its bases."""
    docstrings = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for line, below in itertools.pairwise(definition.body):
            if isinstance(line, ast.AnnAssign) and isinstance(below, ast.Expr):
                docstrings[ast.unparse(line.target)] = ast.literal_eval(below.value)
    return docstrings


def _choices(kind: Any) -> list[Any]:
    """The values of every Literal in a flag's type."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for argument in get_args(kind) for choice in _choices(argument)]


def _topic(name: str) -> str:
    for topic, names in TOPICS.items():
        if name in names.split():
            return topic
    return "data" if name in flag_names(DataConfig) else "the method"
