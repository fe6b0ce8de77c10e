"""A frozen transformers model that turns captions into token states."""

import functools
import logging
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import backend, files
from common.config import publishable
from common.errors import UserError, brief, require

CACHE_BYTES = 1 << 29  # for the token states of recent captions
_LONGEST = 128  # the most tokens of a caption, unless the user chooses
_CARRIED = "text_encoder"  # a checkpoint's folder for an encoder that is not on the Hub
_SETTINGS = (".json", ".txt", ".model")  # the suffixes of its tokenizer's and its configuration's files


class TextEncoder:
    """Turns each caption into `length` tokens of `width` values. The model is loaded when it is first needed."""

    def __init__(self, source: str, length: int = 0, width: int = 0, digest: str = "", commit: str = "") -> None:
        self.source = source
        self.length = length
        self.width = width
        self.digest = digest
        self.commit = commit  # of a Hub id
        self._cache: OrderedDict[str, Tensor] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without its model, which a spawned worker does not need."""
        return TextEncoder, (self.source, self.length, self.width, self.digest, self.commit)

    @classmethod
    def fit(cls, source: str, captions: Sequence[str], length: int) -> "TextEncoder":
        """Makes the encoder of a new run. A `length` of 0 is chosen to hold the longest of `captions`."""
        encoder = cls(backend.kept_copy("text_encoder", source, _CARRIED))
        config = encoder.model.config
        limit = min(encoder._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 10**9))
        if length > limit:
            raise UserError(f"--caption_length {length} is more than the {limit} tokens that {source} takes.")
        longest = max(map(encoder.count_tokens, captions))
        encoder.length = length or min(math.ceil(longest / 4) * 4, _LONGEST, limit)
        encoder.width = config.hidden_size
        return encoder

    @classmethod
    def restore(cls, stored: Mapping[str, Any], checkpoint: Path) -> "TextEncoder":
        if stored["hub_id"]:
            files.hub_ids.add(stored["hub_id"])
        source = stored["hub_id"] or str(checkpoint / _CARRIED)
        return cls(source, stored["length"], stored["width"], stored["digest"], stored.get("commit", ""))

    def describe(self) -> dict[str, Any]:
        described = {"hub_id": self._hub_id, "length": self.length, "width": self.width, "digest": self.digest}
        return described | {"commit": self.commit} if self.commit else described

    def files(self) -> dict[str, Path]:
        if self._hub_id:
            return {}
        return {f"{_CARRIED}/{path.name}": path for path in self._files_ending(".safetensors", *_SETTINGS)}

    def settings_digest(self) -> str:
        """Returns a digest of its tokenizer and configuration. `digest` is that of its weights."""
        carried = (publishable(path) for path in self.settings_files())  # as its copy in a checkpoint has them
        return files.digest([file if isinstance(file, bytes) else files.read_bytes(file) for file in carried])

    def settings_files(self) -> list[Path]:
        return self._files_ending(*_SETTINGS)

    def _files_ending(self, *suffixes: str) -> list[Path]:
        return [path for path in sorted(self._folder.iterdir()) if path.suffix in suffixes]

    @property
    def _hub_id(self) -> str:
        return self.source if self.source in files.hub_ids else ""

    @functools.cached_property
    def _folder(self) -> Path:
        folder = files.fetch(self.source, "--text_encoder", self.commit)
        self.commit = folder.name if self._hub_id else ""
        return folder

    @functools.cached_property
    def _tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # transformers makes an empty one from a config
            raise UserError(f"--text_encoder {self.source} has no tokenizer files. Save the tokenizer there too.")
        return tokenizer

    @functools.cached_property
    def model(self) -> Any:
        weights = sorted(self._folder.glob("*.safetensors"))
        if not weights:
            raise UserError(f"--text_encoder {self.source} has no .safetensors weights, and pickles are not read.")
        digest = files.digest_contents(weights)
        if self.digest and digest != self.digest:
            raise UserError(f"The text encoder {self.source} is damaged, or has changed since this model was trained.")
        self.digest = digest
        encoders = require("transformers", "--text_encoder").MODEL_FOR_TEXT_ENCODING_MAPPING  # as T5's alone
        kind = "AutoModelForTextEncoding" if type(self._load("AutoConfig")) in encoders else "AutoModel"
        logging.getLogger("transformers.modeling_utils").addFilter(_tells_of_harm)
        model = self._load(kind, use_safetensors=True, dtype=torch.float32)
        model = model.get_encoder() if hasattr(model, "decoder") else getattr(model, "text_model", model)
        if model.main_input_name != "input_ids":
            raise UserError(f"--text_encoder {self.source} is a {type(model).__name__}, which does not read text.")
        return model.eval().requires_grad_(False)

    def _load(self, kind: str, **options: Any) -> Any:
        loader = getattr(require("transformers", "--text_encoder"), kind)
        folder = self._folder
        load = functools.partial(loader.from_pretrained, folder, trust_remote_code=False, **options)
        try:
            with torch.random.fork_rng(devices=[]):  # loading must not shift the weights of a model made next
                return files.retried(load, folder)
        except Exception as error:  # transformers, tokenizers and safetensors raise unrelated types
            raise UserError(f"--text_encoder {self.source} cannot be loaded as one ({brief(error)}).") from None

    @functools.lru_cache(maxsize=1 << 16)  # noqa: B019
    def count_tokens(self, caption: str) -> int:
        return len(self._tokenizer(caption, verbose=False)["input_ids"])

    def flaw(self, caption: str) -> str:
        """Returns the key under which the log counts a faulty caption, and an empty string for a sound one."""
        if not caption:
            return "captions_absent"
        return "captions_cut" if self.count_tokens(caption) > self.length else ""

    def cut(self, captions: Sequence[str | None]) -> list[str]:
        """Returns the captions that are longer than `length` tokens."""
        return [caption for caption in captions if caption and self.count_tokens(caption) > self.length]

    def as_read(self, caption: str, cut: bool = True) -> str:
        """Returns what the encoder reads of a caption: without its unknown words, and if `cut`, without its excess."""
        tokens = self._tokenizer(caption, truncation=cut, max_length=self.length if cut else None, verbose=False)
        return self._tokenizer.decode(tokens["input_ids"], skip_special_tokens=True).strip()

    def unknown(self, captions: Sequence[str | None]) -> list[str]:
        """Returns the captions of which the tokenizer knows less than half."""
        return [text for text in captions if text and 2 * len(self.as_read(text, cut=False)) < len(text)]

    def __call__(self, captions: Sequence[str], device: torch.device) -> Tensor:
        """Returns (B, length, width) states. A token has unit scale, and padding, as of an empty caption, is zeros."""
        if device.type == "xla":  # no cache: XLA takes two stacks of one shape for one graph, whichever rows repeat
            masks: Any = require("transformers.masking_utils", "--text_encoder", "transformers")
            masks.is_tracing = lambda *_: True  # otherwise transformers reads each mask back from the device
            return self._encode(list(captions), device).float()
        new = [caption for caption in dict.fromkeys(captions) if caption not in self._cache]
        # Alone, a caption is encoded to the same bits whatever the cache holds. Accelerators need one shape instead.
        size = 1 if device.type == "cpu" else 32
        for first in range(0, len(new), size):
            chunk = new[first : first + size]
            states = self._encode(chunk + [""] * (size - len(chunk)), device)
            self._cache.update(zip(chunk, (state.half() for state in states), strict=False))
        for caption in captions:
            self._cache.move_to_end(caption)
        result = torch.stack([self._cache[caption].float() for caption in captions])  # autocast cannot stack fp16
        while len(self._cache) * self.length * self.width * 2 > CACHE_BYTES:
            self._cache.popitem(last=False)
        return result

    @torch.no_grad()
    def _encode(self, captions: list[str], device: torch.device) -> Tensor:
        tokenize = functools.partial(self._tokenizer, truncation=True, max_length=self.length)
        rows = [tokenize(caption)["input_ids"] or [0] for caption in captions]
        length = len(rows[0]) if len(rows) == 1 and device.type == "cpu" else self.length
        ids = torch.tensor([row + [0] * (length - len(row)) for row in rows]).to(device)
        counts = torch.tensor([len(row) if caption else 0 for row, caption in zip(rows, captions, strict=True)])
        self.model.to(device)
        return F.pad(self.of_tokens(ids, counts.to(device)), (0, 0, 0, self.length - length))

    def of_tokens(self, ids: Tensor, counts: Tensor) -> Tensor:
        """Returns the states of (B, tokens) ids, of which each row's first `counts` are real and the rest padding."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        with torch.autocast(ids.device.type, enabled=False):  # T5 overflows in fp16
            mask = (positions < counts[:, None].clamp_min(1)).long()  # attention needs something to look at
            states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        states = F.layer_norm(states, states.shape[-1:]) * (positions < counts[:, None])[..., None]
        return states.half().float()  # as the cache keeps them


def _tells_of_harm(record: logging.LogRecord) -> bool:
    """Filters out transformers' report of tensors that an encoder has no use for, such as T5's head."""
    text = record.getMessage()
    return "UNEXPECTED" not in text or "MISSING" in text or "MISMATCH" in text
