"""Tables, masks, conditioning images and prompts, in the forms that people keep them."""

import io
import json
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from common import pretrained
from common.config import ConditionConfig, DataConfig, RunConfig, parse
from common.data import open_data
from common.data.tables import read_prompts
from common.errors import UserError
from common.generate.editing import read_mask

from helpers import NANO, QUIET, encoded, pictures, put, refused, run, write_tar

IMAGES, WORDS = pictures(3)[0], ["a dark square", "a gray square", "a light square"]
ROWS = [{"file_name": f"{i}.png", "text": words} for i, words in enumerate(WORDS)]


class Flags(ConditionConfig, DataConfig):
    def __init__(self, **flags):
        DataConfig.__init__(self)
        ConditionConfig.__init__(self)
        vars(self).update({name: value if name == "max_skipped" else str(value) for name, value in flags.items()})


def fill(folder, names=("0.png", "1.png", "2.png"), images=IMAGES):
    for name, image in zip(names, images, strict=True):
        put(folder / name, encoded(image))
    return folder


def each(row):
    return "".join(row.format(i=i, next=i + 1, words=words) + "\n" for i, words in enumerate(WORDS))


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def captions(captioned):
    return lambda data, **flags: open_data(
        Flags(data=data, text_encoder=captioned / "encoder", **flags)
    ).conditions.captions()


COCO = {
    "images": [{"id": 7 - i, "file_name": f"{i}.png"} for i in range(3)],
    "annotations": [{"id": i, "image_id": 7 - i % 3, "caption": words} for i, words in enumerate([*WORDS, "later"])],
}
TABLES = {
    "row numbers": ("in/metadata.csv", "id,photo,text\n" + each("{next},{i}.png,{words}")),
    "another word": ("in/metadata.csv", "picture,text\n" + each("{i}.png,{words}")),
    "pandas' index": ("in/captions.csv", ",Image File,caption\n" + each("{next},{i}.png,{words}")),
    "lists": ("in/metadata.csv", "file,captions\n" + each("{i}.png,\"['{words}', 'other']\"")),
    "arrays": ("in/metadata.csv", "file,captions\n" + each("{i}.png,['{words}' 'other']")),
    "converted": ("in/metadata.tsv", "file\ttext\n" + each("{i}.JPG\t{words}")),
    "a list": ("in/dataset.json", json.dumps(ROWS, indent=1)),
    "lines": ("in/prompt.json", each('{{"target": "{i}.png", "prompt": "{words}"}}')),
    "coco": ("in/annotations/captions_val.json", json.dumps(COCO)),
    "parquet": ("in/metadata.parquet", parquet(ROWS)),
    "utf-16": ("in/metadata.tsv", ("file\ttext\n" + each("{i}.png\t{words}")).encode("utf-16")),
    "above": ("metadata.csv", "file,text\nother/0.png,wrong\n" + each("in/{i}.png,{words}")),
}


@pytest.mark.parametrize("name, content", TABLES.values(), ids=TABLES)
def test_a_table_gives_each_picture_its_caption_where_it_lies_or_by_metadata(name, content, captions, tmp_path):
    table = put(tmp_path / name, content if isinstance(content, bytes) else content.encode())
    assert captions(fill(tmp_path / "in")) == WORDS
    assert captions(tmp_path / "in", metadata=table.rename(table.with_stem("mine"))) == WORDS
    if "/" in name and "parquet" not in name:  # which beside so few images is taken to hold the samples
        with pytest.raises(UserError, match=r"--metadata.*mine\."):
            captions(tmp_path / "in")


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("metadata.csv", 'file,text\n0.png,a\n1.png,"Open\n2.png,c\n', "line 3.*quote"),
        ("metadata.tsv", 'file\ttext\n0.png\t"Open\n1.png\ta disc of 12"\n2.png\tc\n', "line 2.*later rows"),
        ("metadata.csv", "id,stem,text\n" + each("{next},{i},{words}"), "--image_column"),
        ("metadata.json", '{"version": 2}', "no list of rows"),
        ("1.txt", "café".encode("cp1252"), "1.txt.*UTF-8"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(name, content, message, captions, tmp_path):
    put(fill(tmp_path) / name, content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        captions(tmp_path)
    if message == "--image_column":
        assert captions(tmp_path, image_column="stem") == WORDS


def test_tags_gaps_and_caption_files(captions, tmp_path):
    put(fill(tmp_path / "a") / "metadata.tsv", b"file\ttext\n0.png\tsky, image, id\n1.png\tNaN\n2.png\t\n")
    put(tmp_path / "a/2.caption", b"beside")
    assert captions(tmp_path / "a", max_skipped=1) == ["sky, image, id", None, "beside"]
    fill(tmp_path / "b", [unicodedata.normalize("NFD", "é.png")], IMAGES[:1])
    assert captions(put(tmp_path / "b/é.txt", b"composed").parent, max_skipped=1) == ["composed"]


def test_a_shard_s_text_is_utf_8_and_unknown_words_are_refused(captions, tmp_path):
    for kind, content in (("txt", "é".encode("cp1252")), ("json", '{"text": "é"}'.encode("cp1252"))):
        write_tar(tmp_path / "a.tar", {"0.png": encoded(IMAGES[0]), f"0.{kind}": content})
        with pytest.raises(UserError, match=f"a.tar:0.{kind}.*UTF-8"):
            captions(tmp_path / "a.tar")
    for index in range(3):
        put(fill(tmp_path / "b") / f"{index}.txt", "黑色的方块".encode())
    with pytest.raises(UserError, match="--text_encoder.*does not know"):
        captions(tmp_path / "b")


@pytest.mark.parametrize("layout", ["suffix", "both", "beside", "table"])
def test_each_picture_gets_its_own_conditioning_image(layout, tmp_path):
    photos, partners, names = tmp_path / "photos", tmp_path / "edges", ["1", "10", "11"]
    fill(photos, [f"{name}{'_rgb' * (layout == 'both')}.png" for name in names])
    endings = {"suffix": "x4", "both": "_edge", "beside": "_mask", "table": "0"}
    partners = photos if layout == "beside" else partners
    fill(partners, [f"{name}{endings[layout]}.png" for name in names], 255 - IMAGES)
    if layout == "table":
        rows = "".join(f"edges/{name}0.png,photos/{name}.png\n" for name in names)
        photos = put(tmp_path / "metadata.csv", f"conditioning_image,image\n{rows}".encode()).parent
    batch = open_data(Flags(data=photos, condition_data=partners)).head(9)
    assert len(batch.x) == 3 and (batch.x + batch.context.partner).abs().max() < 1e-6


def test_a_picture_is_not_its_own_partner_and_faint_ones_are_refused(tmp_path):
    with pytest.raises(UserError, match="--data itself"):
        open_data(Flags(data=fill(tmp_path / "a"), condition_data=tmp_path / "a"))
    strokes = np.concatenate([np.full((3, 8, 8, 3), 255, np.uint8), IMAGES.reshape(3, 8, 8, 1)], axis=3)
    for images in (IMAGES // 8, strokes):
        flags = dict(data=tmp_path / "a", condition_data=fill(tmp_path / "b", images=images))
        with pytest.raises(UserError, match="nearly one shade.*--condition_kind"):
            open_data(Flags(**flags))
        assert open_data(Flags(**flags, condition_kind="picture")).size == 3


MARKS = np.zeros((8, 8), np.uint8)
MARKS[2:4, 5:] = 1
PHOTO = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


def palette(indices):
    image = Image.fromarray(indices).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 30, 0])
    return image


def mask_of(mask, folder, photo=PHOTO):
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(folder / "mask.png")
    originals = open_data(DataConfig(data=str(put(folder / "photo.png", encoded(photo)))), train=False)
    return read_mask(str(folder / "mask.png"), originals, (1, 8, 8))[0].numpy()


@pytest.mark.parametrize(
    "mask",
    [
        MARKS, 255 * MARKS, 65535 * MARKS.astype(np.uint16), MARKS.astype(bool), palette(MARKS * (1 + PHOTO // 4 % 2)),
        np.dstack([0 * MARKS, 0 * MARKS, 255 * MARKS]), np.dstack([PHOTO, 255 - 255 * MARKS]),
        np.dstack([0 * MARKS, 255 - 255 * MARKS]), np.kron(255 * MARKS, np.pad([[1]], 7)).astype(np.uint8),
    ],
    ids=["ones", "white", "deep", "bits", "palette", "blue", "erased", "hole", "thin"],
)  # fmt: skip
def test_a_mask_marks_the_same_pixels_however_it_was_drawn(mask, tmp_path):
    assert np.array_equal(mask_of(mask, tmp_path), MARKS)


def test_a_mask_is_cropped_as_its_picture_is_or_refused(tmp_path):
    wide = np.pad(PHOTO, ((0, 0), (4, 4)))
    assert np.array_equal(mask_of(np.pad(MARKS, ((0, 0), (4, 4)), constant_values=1), tmp_path, wide), MARKS)
    red_on_white = np.dstack([255 + 0 * MARKS, 255 - 255 * MARKS, 255 - 255 * MARKS])
    cases = (
        (MARKS, wide, "8x8.*8x16"),
        (np.dstack([255 * MARKS] * 2), PHOTO, "transparency"),
        (red_on_white, PHOTO, "ground"),
    )
    for mask, photo, message in cases:
        with pytest.raises(UserError, match=message):
            mask_of(mask, tmp_path, photo)


def test_python_takes_paths_and_images(teacher, tmp_path):
    model, photo, mask = (
        pretrained.load(teacher),
        put(tmp_path / "a.png", encoded(PHOTO)),
        put(tmp_path / "b.png", encoded(MARKS)),
    )
    made = [
        model.images(1, init_image=kind(photo), mask=kind(mask), steps=2) for kind in (str, lambda x: x, Image.open)
    ]
    assert made[0] == made[1] == made[2]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "one, two\r\n\r\nthree\r\n"), ("a.csv", "Prompt\none, two\nthree"),
        ("a.CSV", 'My prompts\n\nid,text,seed\n1,"one, two",4\n,,\n2,three,5'), ("a.json", '["one, two", "three"]'),
        ("a.jsonl", '{"prompt": "one, two"}\n{"prompt": "three"}'),
    ],
)  # fmt: skip
def test_a_prompt_file_may_be_a_table(name, content, tmp_path):
    assert [*filter(None, read_prompts(put(tmp_path / name, content.encode())))] == ["one, two", "three"]
    with pytest.raises(UserError, match="does not exist"):
        read_prompts(tmp_path / f"typo_{name}")


@pytest.mark.parametrize("kind", [".npy", ".npz"])
def test_fill_values_and_four_float_channels_are_refused(kind, tmp_path):
    def opened(array):
        (np.save if kind == ".npy" else np.savez)(tmp_path / f"a{kind}", array)
        return open_data(DataConfig(data=str(tmp_path / f"a{kind}")))

    array = np.random.default_rng(0).normal(990, 5, (4, 8, 8)).astype(np.float32)
    array[0, 0, 0] = 999  # a value among others
    assert opened(array).size == 4
    for value in (-9999, 9.96921e36):
        array[2, :3] = value
        with pytest.raises(UserError, match="sample 2.*fill value"):
            opened(array)
    if kind == ".npz":
        with pytest.raises(UserError, match="alpha"):
            opened(np.ones((2, 4, 8, 8), np.float32))


def test_config_numbers_and_gaps_in_any_spelling(tmp_path):
    def parsed(text):
        return parse(RunConfig, words=["--output_dir", str(tmp_path), "--config", str(put(tmp_path / "a.yaml", text))])

    cfg = parsed(b"max_steps: 1.5e5\nlog_every: 1E+2\ncompile: NULL\nthreads: Null")
    assert (cfg.max_steps, cfg.log_every, cfg.compile, cfg.threads) == (150_000, 100, None, None)
    with pytest.raises(UserError, match="a.yaml: seed"):
        parsed(b"seed: [1, 2]")


def test_inspect_shows_the_conditioning_image_beside_its_picture(captioned, tmp_path):
    flags = ("--condition_data", fill(tmp_path / "b", images=255 - IMAGES), "--out", tmp_path / "grid.png")
    run("common.inspect", fill(tmp_path / "a"), *flags)
    shown = np.array(Image.open(tmp_path / "grid.png").convert("L"))
    assert {*IMAGES[0].flat, *(255 - IMAGES[0]).flat} <= {*shown.flat}
    for index, words in enumerate(WORDS):
        put(tmp_path / f"a/{index}.txt", words.encode())
    run("common.inspect", tmp_path / "a", *flags, "--text_encoder", captioned / "encoder")
    assert Image.open(tmp_path / "grid.png").height > shown.shape[0]


def test_a_student_and_a_score_find_a_table_that_has_moved(captioned, classifier, tmp_path):
    table, moved = put(tmp_path / "mine.json", json.dumps(ROWS).encode()), tmp_path / "moved.json"
    flags = ("--data", fill(tmp_path / "in"), "--metadata", table, "--text_encoder", captioned / "encoder")
    run(*NANO, *flags, "--max_steps", 1, "--output_dir", tmp_path / "dit")
    table.rename(moved)
    for command in (
        ("train_speedup.py", *QUIET, "--teacher", tmp_path / "dit", "--max_steps", 1, "--output_dir", tmp_path / "sid"),
        ("common.eval_fid", tmp_path / "dit", "--features", classifier, "--num", 3, "--steps", 1),
    ):
        assert "mine.json" in refused(*command)
        run(*command, "--metadata", moved)
