"""From flags to a `Request`. `common.sample`, `common.eval_fid` and `Pretrained.images` all come here."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import torch
import tyro
from torch import Tensor

from common.config import NonNegativeInt, PositiveInt
from common.data.base import Data
from common.data.conditions import ConditionImages, Inputs, refuse_misread
from common.data.recorded import refuse_unusable, source_conditions, source_data
from common.data.tables import read_prompts
from common.errors import UserError, notice
from common.generate.editing import Editor, edit
from common.interfaces import Generator, Request, Sampling, Space


@dataclass(kw_only=True)
class SamplingFlags:
    seed: NonNegativeInt = 0
    """Sample i of a seed is the same at any batch size or process count."""
    labels: tuple[str, ...] = ()
    """Classes to cycle through, by name or else by index."""
    steps: PositiveInt | None = None
    """Sampler steps, or an equilibrium model's iterations. Unset, the model's default."""
    guidance: float | None = None
    """Classifier-free guidance; 1 is none."""
    guidance_interval: tyro.conf.DisallowNone[tuple[float, float] | None] = None
    """LOW HIGH: the noise levels, from 0 (clean) to 1, at which to guide. Unset, the model's default."""
    sampler: str | None = None
    """whitened, shifted, sde, multistep or euler for flow models; ddpm, ddim or dpm for the others."""
    data: str | None = None
    """Inputs for a model that needs some, such as an autoencoder. Unset, its training data."""
    prompts: tuple[str, ...] = ()
    """For a model of captions: sample i takes prompt i, and they start again when they run out. Unset, the data's."""
    prompt_file: str = ""
    """The same from a file: one on each line, or a column of a CSV, JSON or Parquet table."""
    cut_prompts: bool = False
    """Cut a prompt that is longer than the model's --caption_length, in place of refusing it."""
    condition_data: str | None = None
    """For a model of conditioning images: a folder of them. Sample i takes input i, in name order."""
    metadata: str = ""
    """The table of captions or conditioning images for the data that this command reads."""

    def request(self, generator: Generator, space: Space, num: int) -> Request:
        sampling = resolve(generator, space, Sampling(self.steps, self.guidance, self.sampler, self.guidance_interval))
        return Request(generator, space, sampling, num, self.seed, choose_labels(space, self.labels, num))

    def own_inputs(self, space: Space) -> Inputs | None:
        """The prompts and conditioning images that were given, if any."""
        prompts = self._prompts()
        folder = self.condition_data
        if prompts and not space.text:
            raise UserError("--prompts: this model was trained without --text_encoder, and cannot read them.")
        refuse_unusable(folder, space)
        if not (prompts or folder):
            return None
        if (space.text and not prompts) or (space.condition_shape and not folder):
            raise UserError("This model takes both --prompts and --condition_data. Give both, or neither.")
        if space.text:
            refuse_misread(prompts, space.text, self.cut_prompts)
        return Inputs(space, prompts, ConditionImages(folder).paths if folder else [])

    def _prompts(self) -> Sequence[str]:
        if broken := [prompt for prompt in self.prompts if re.search("[\ud800-\udfff]", prompt)]:
            raise UserError(f"--prompts {broken[0]!a} is not UTF-8. Set your terminal to that, or use --prompt_file.")
        if not self.prompt_file:
            return self.prompts
        if self.prompts:
            raise UserError("Give --prompts or --prompt_file, not both.")
        prompts = [prompt for prompt in read_prompts(Path(self.prompt_file).expanduser()) if prompt]
        if not prompts:
            raise UserError(f"--prompt_file {self.prompt_file} is empty, or a table with no column 'prompt' or 'text'.")
        return prompts

    def check_captions(self, data: Data) -> None:
        """Refuse data, other than the model's own, if its text encoder cannot read over 5% of the captions whole."""
        if data.space.text:
            refuse_misread(data.conditions.captions(), data.space.text, self.cut_prompts, share=0.05)


@dataclass(kw_only=True)
class ImageFlags(SamplingFlags):
    num: PositiveInt | None = None
    """How many samples. Unset, 64; or one for each input in a folder; or 1 with --beatmap."""
    init_image: str | None = None
    """For a diffusion model: an image to edit, or a folder of them. It is cropped and resized to the model's size."""
    strength: float | None = None
    """0 returns that image and 1 ignores it. Unset, 0.6, or 1 with --mask."""
    mask: str | None = None
    """An image that is white, or transparent, where --init_image is repainted. The rest comes back unchanged."""

    def image_request(self, generator: Generator, space: Space) -> Request:
        """The `request`, completed with any editing and with the inputs that the model needs."""
        request = edit(self.request(generator, space, 0), self.init_image, self.strength, self.mask)
        inputs = self.own_inputs(space) or self._recorded_inputs(generator, space)
        num = self._count(request.generator, inputs)
        return dataclasses.replace(request, num=num, labels=choose_labels(space, self.labels, num), inputs=inputs)

    def _recorded_inputs(self, generator: Generator, space: Space) -> Data | None:
        """The inputs from --data, or else from the training data that the checkpoint records."""
        if not (space.conditioned or generator.reads_data):
            return None
        if not space.conditioned:
            return source_data(space, self.data, unchanged=False, metadata=self.metadata)
        try:
            data = source_conditions(space, self.data, unchanged=False, metadata=self.metadata)
        except UserError as error:
            flag = "--prompts" if space.text else "--condition_data"
            raise UserError(f"Give {flag}. Without that: {error}") from None
        if self.data is not None:
            self.check_captions(data)
        return data

    def _count(self, generator: Generator, inputs: Data | None) -> int:
        """The number of samples, as the help of --num describes it."""
        images = len(inputs.condition_paths) if isinstance(inputs, Inputs) else 0
        prompts = len(inputs.prompts) if isinstance(inputs, Inputs) else 0
        originals = (generator.originals.size or 0) if isinstance(generator, Editor) else 0
        if self.num:
            num = self.num
        elif images or originals > 1:
            num = max(images, originals)
        else:
            num = max(64, prompts)
        return min(num, inputs.size or num) if inputs and generator.reads_data else num


def resolve(generator: Generator, space: Space, asked: Sampling) -> Sampling:
    """The generator's defaults, overridden by what was asked for, which must make sense for it."""
    defaults = generator.defaults
    if asked.guidance not in (None, 1):
        if not (space.classes or space.conditioned):
            raise UserError("--guidance contrasts a class with no class, and this model has no classes. Leave it out.")
        if defaults.guidance is None:
            raise UserError("--guidance needs a model trained with label dropout, and this one was not. Leave it out.")
    if asked.guidance_interval is not None:
        if defaults.guidance_interval is None:
            raise UserError("--guidance_interval: this model's script has no such setting. Leave it out.")
        guidance = defaults.guidance if asked.guidance is None else asked.guidance
        if guidance in (None, 1):
            notice("--guidance_interval has no effect without --guidance.")
    if asked.steps is not None and (defaults.steps is None or asked.steps < 1):
        raise UserError("--steps must be at least 1." if defaults.steps else "This model has no --steps to set.")
    if asked.sampler is not None and asked.sampler not in generator.samplers:
        raise UserError(f"--sampler {asked.sampler}: this model has {', '.join(generator.samplers) or 'no choice'}.")
    if asked.sampler and generator.usual_steps.get(asked.sampler):  # another sampler may need more
        defaults = dataclasses.replace(defaults, steps=generator.usual_steps[asked.sampler])
    overrides = {name: value for name, value in vars(asked).items() if value is not None}
    sampling = dataclasses.replace(defaults, **overrides)
    generator.check_sampling(sampling)
    return sampling


def choose_labels(space: Space, asked: Sequence[int | str], num: int) -> Tensor | None:
    """Cycle through the classes that were asked for, by name or index. None leaves the choice to `samples`."""
    if not asked:
        return None
    if not space.classes:
        raise UserError("--labels: this model has no classes. Leave it out.")
    indices = [_class_index(space, label) for label in asked]
    return torch.tensor(list(itertools.islice(itertools.cycle(indices), num)))


def _class_index(space: Space, given: int | str) -> int:
    """Text is tried as a class's name, an index, a file's name and a synonym, in that order. A number is an index."""
    label = str(given)
    matches = [i for i, name in enumerate(space.classes) if name == given]
    if label.isdecimal() and int(label) < space.num_classes:
        if not matches:
            matches = [int(label)]
        elif matches != [int(label)]:
            notice(f"--labels {label} is the class of that name, not '{space.classes[int(label)]}' at that index.")
    elif not isinstance(given, str):
        raise UserError(f"labels: {given} is no index from 0 to {space.num_classes - 1}. Give a name as a string.")
    if not matches:
        matches = [i for i, name in enumerate(space.classes) if PurePath(name).name in (label, f"{label}.osu")]
    if not matches:
        synonyms = ([word.strip().casefold() for word in name.split(",")] for name in space.classes)
        matches = [i for i, words in enumerate(synonyms) if label.strip().casefold() in words]
    if not matches:
        raise UserError(
            f"--labels {label} names 0 classes. Give an index from 0 to {space.num_classes - 1}, "
            f"or a name such as '{space.classes[0]}'."
        )
    if len(matches) > 1:
        choices = " or ".join(f"{i} for {space.classes[i]!r}" for i in matches[:10])
        raise UserError(f"--labels {label} names {len(matches)} classes. Give an index: {choices}.")
    return matches[0]
