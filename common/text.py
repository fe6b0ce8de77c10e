"""A frozen transformers model that turns captions into token states."""

import functools
import logging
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

CACHE_BYTES = 1 << 29
_LONGEST = 128  # tokens, where the user has not chosen
_CARRIED = "text_encoder"  # a checkpoint's folder for an encoder that is not on the Hub
_SETTINGS = (".json", ".txt", ".model")


def _tells_of_harm(record: logging.LogRecord) -> bool:
    """transformers also reports the tensors that an encoder has no use for, such as T5's head."""
    return "UNEXPECTED" not in (text := record.getMessage()) or "MISSING" in text or "MISMATCH" in text


class TextEncoder:
    """`length` tokens of `width` values for each caption. The model is loaded when it is first needed."""

    def __init__(self, source: str, length: int = 0, width: int = 0, digest: str = "", commit: str = "") -> None:
        self.source = source
        self.length = length
        self.width = width
        self.digest = digest
        self.commit = commit  # of a Hub id
        self._cache: OrderedDict[str, Tensor] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker needs no model."""
        return TextEncoder, (self.source, self.length, self.width, self.digest, self.commit)

    @classmethod
    def fit(cls, source: str, captions: Sequence[str], length: int) -> "TextEncoder":
        """For a new run. A `length` of 0 holds the longest of `captions`."""
        encoder = cls(backend.kept_copy("text_encoder", source, _CARRIED))
        config, tokenizer = encoder.model.config, encoder._tokenizer
        limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 10**9))
        if length > limit:
            raise UserError(f"--caption_length {length} is more than the {limit} tokens that {source} takes.")
        longest = max(map(encoder.count_tokens, captions))
        encoder.length, encoder.width = length or min(-(-longest // 4) * 4, _LONGEST, limit), config.hidden_size
        return encoder

    @classmethod
    def restore(cls, stored: Mapping[str, Any], checkpoint: Path) -> "TextEncoder":
        files.hub_ids.update(filter(None, [stored["hub_id"]]))
        source = stored["hub_id"] or str(checkpoint / _CARRIED)
        return cls(source, stored["length"], stored["width"], stored["digest"], stored.get("commit", ""))

    def describe(self) -> dict[str, Any]:
        described = {"hub_id": self._hub_id, "length": self.length, "width": self.width, "digest": self.digest}
        return described | {"commit": self.commit} if self.commit else described

    def files(self) -> dict[str, Path]:
        if self._hub_id:
            return {}
        return {f"{_CARRIED}/{path.name}": path for path in self._ending(".safetensors", *_SETTINGS)}

    def settings_digest(self) -> str:
        """Of its tokenizer and configuration. `digest` is of its weights."""
        carried = (publishable(path) for path in self.settings_files())  # as its copy in a checkpoint has them
        return files.digest([each if isinstance(each, bytes) else files.read_bytes(each) for each in carried])

    def settings_files(self) -> list[Path]:
        return self._ending(*_SETTINGS)

    def _ending(self, *suffixes: str) -> list[Path]:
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
        if digest != (self.digest or digest):
            raise UserError(f"The text encoder {self.source} is damaged, or has changed since this model was trained.")
        self.digest = digest
        halves = require("transformers", "--text_encoder").MODEL_FOR_TEXT_ENCODING_MAPPING  # T5 without its decoder
        kind = "AutoModelForTextEncoding" if type(self._load("AutoConfig")) in halves else "AutoModel"
        logging.getLogger("transformers.modeling_utils").addFilter(_tells_of_harm)
        model = self._load(kind, use_safetensors=True, dtype=torch.float32)
        model = model.get_encoder() if hasattr(model, "decoder") else getattr(model, "text_model", model)
        if model.main_input_name != "input_ids":
            raise UserError(f"--text_encoder {self.source} is a {type(model).__name__}, which does not read text.")
        return model.eval().requires_grad_(False)

    def _load(self, kind: str, **options: Any) -> Any:
        loader, folder = getattr(require("transformers", "--text_encoder"), kind), self._folder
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
        """What is amiss with a caption, as the log counts it."""
        return "captions_absent" if not caption else "captions_cut" if self.count_tokens(caption) > self.length else ""

    def cut(self, captions: Sequence[str | None]) -> list[str]:
        """Those that are too long for it."""
        return [each for each in captions if each and self.count_tokens(each) > self.length]

    def as_read(self, caption: str, cut: bool = True) -> str:
        """What is left of a caption without its unknown words."""
        tokens = self._tokenizer(caption, truncation=cut, max_length=self.length if cut else None, verbose=False)
        return self._tokenizer.decode(tokens["input_ids"], skip_special_tokens=True).strip()

    def unknown(self, captions: Sequence[str | None]) -> list[str]:
        """Those of which it can read less than half."""
        return [each for each in captions if each and 2 * len(self.as_read(each, cut=False)) < len(each)]

    def __call__(self, captions: Sequence[str], device: torch.device) -> Tensor:
        """(B, length, width). Each token has unit scale, padding is zeros, and an empty caption is all padding."""
        if device.type == "xla":  # which takes two stacks of one shape for one graph, whichever rows repeat in them
            masks: Any = require("transformers.masking_utils", "--text_encoder", "transformers")
            masks.is_tracing = lambda *_: True  # as XLA is. Otherwise transformers reads each mask back
            return self._encode(list(captions), device).float()
        new = [caption for caption in dict.fromkeys(captions) if caption not in self._cache]
        # Alone, a caption is encoded to the same bits whatever the cache holds. Accelerators need one shape instead.
        size = 1 if device.type == "cpu" else 32
        for some in (new[first : first + size] for first in range(0, len(new), size)):
            states = self._encode(some + [""] * (size - len(some)), device)
            self._cache.update(zip(some, (each.half() for each in states), strict=False))
        for caption in captions:
            self._cache.move_to_end(caption)
        result = torch.stack([self._cache[caption].float() for caption in captions])  # autocast cannot stack fp16
        while len(self._cache) * self.length * self.width * 2 > CACHE_BYTES:
            self._cache.popitem(last=False)
        return result

    @torch.no_grad()
    def _encode(self, captions: list[str], device: torch.device) -> Tensor:
        tokens = [
            self._tokenizer(each, truncation=True, max_length=self.length)["input_ids"] or [0] for each in captions
        ]
        length = len(tokens[0]) if len(tokens) == 1 and device.type == "cpu" else self.length
        ids = torch.tensor([each + [0] * (length - len(each)) for each in tokens]).to(device)
        counts = torch.tensor([len(each) * bool(caption) for each, caption in zip(tokens, captions, strict=True)])
        self.model.to(device)
        return F.pad(self.of_tokens(ids, counts.to(device)), (0, 0, 0, self.length - length))

    def of_tokens(self, ids: Tensor, counts: Tensor) -> Tensor:
        """From (B, tokens) ids, of which each row's first `counts` are real."""
        places = torch.arange(ids.shape[1], device=ids.device)
        with torch.autocast(ids.device.type, enabled=False):  # T5 overflows in fp16
            seen = (places < counts[:, None].clamp_min(1)).long()  # attention needs something to look at
            states = self.model(input_ids=ids, attention_mask=seen).last_hidden_state
        states = F.layer_norm(states, states.shape[-1:]) * (places < counts[:, None])[..., None]
        return states.half().float()  # as the cache keeps them
