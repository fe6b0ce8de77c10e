"""A large set's images are decoded once, and give the batches that decoding them each time would."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import PartialState
from torch.utils.data import DataLoader

from common.config import RunConfig
from common.data import images
from common.data.loader import Loader

from helpers import opened, pictures, write_folder

COUNT, EPOCH = 24, 6  # images, and the steps in which each is seen once


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A folder that counts as too large to decode at the start."""
    monkeypatch.setattr(images, "_SMALL_COUNT", 0)
    monkeypatch.setattr("common.data.loader.loader_workers", lambda: 0)
    PartialState(cpu=True)
    return write_folder(tmp_path / "large", *pictures(COUNT, channels=3))


def batches(data, steps):
    loader = Loader(data, RunConfig(batch_size=COUNT // EPOCH), steps)
    try:
        return torch.stack([loader.share(step).x for step in steps])
    finally:
        loader.close()


@pytest.mark.parametrize("start, workers", [(None, 0), ("fork", 3), ("spawn", 1)])
def test_after_one_epoch_by_any_workers_no_file_is_needed(large, start, workers, monkeypatch):
    monkeypatch.setattr("common.data.loader.loader_workers", lambda: workers)
    monkeypatch.setattr("common.data.workers.DataLoader", partial(DataLoader, multiprocessing_context=start))
    data = opened(large, train=True, flip=True)
    expected = batches(opened(large, flip=True), range(1, 3 * EPOCH + 1))
    assert torch.equal(batches(data, range(1, EPOCH + 1)), expected[:EPOCH])
    for path in large.rglob("*.png"):
        path.unlink()
    assert torch.equal(batches(data, range(EPOCH + 1, 3 * EPOCH + 1)), expected[EPOCH:]) and not data.skipped


@pytest.mark.parametrize("fitting", [0, 10, COUNT])
def test_pictures_beyond_the_budget_are_decoded_each_time(large, fitting, monkeypatch):
    monkeypatch.setattr(images, "_budget", lambda: fitting * (3 * 8 * 8 + 1))
    expected, data, reads = batches(opened(large), range(1, 3 * EPOCH + 1)), opened(large, train=True), Counter()
    monkeypatch.setattr(data, "source", lambda index, source=data.source: reads.update([index]) or source(index))
    assert torch.equal(batches(data, range(1, 3 * EPOCH + 1)), expected)
    assert [reads[index] for index in range(COUNT)] == [1] * fitting + [3] * (COUNT - fitting)


def test_a_crop_that_moves_is_not_frozen(large):
    data = opened(large, train=True, crop="resized")
    assert not np.array_equal(*(data.read(0, np.full(5, chance)).x for chance in (0.1, 0.9)))


def test_a_row_that_a_full_disk_cut_short_is_not_kept(monkeypatch):
    kept, write = images.Decoded((1, 4, 4)), images.os.pwrite
    kept.put(1, np.ones((1, 4, 4), np.uint8))
    monkeypatch.setattr(images.os, "pwrite", lambda file, content, at: write(file, content[:5], at))
    kept.put(0, np.ones((1, 4, 4), np.uint8))
    assert kept.get(0) is None and kept.get(1).sum() == 16
