"""Beatmaps, checked by reading what we write with `slider`."""

import zipfile

import numpy as np
import pytest
import slider
import torch

from common.config import DataConfig, ImageConfig
from common.data import open_data
from common.domains import osu
from common.domains.beatmaps import Playfield, features, measure
from common.domains.osu import rewrite
from common.errors import UserError

from helpers import NANO, ROOT, osu_text, put, refused, run

SHARED = ROOT.parent / "shared/beatmaps"  # public test maps, which are not part of this repository
REAL = sorted(SHARED.glob("maps/*.osu")) or [pytest.param(None, marks=pytest.mark.skip(reason="no real maps"))]
TEXT = osu_text()


def objects(content):
    return slider.Beatmap.parse(content.decode("utf-8-sig")).hit_objects(stacking=False)


def assert_same_rhythm(before, after):
    assert [(type(o), o.time, o.hitsound, o.new_combo) for o in after] == [
        (type(o), o.time, o.hitsound, o.new_combo) for o in before
    ]
    for old, new in zip(before, after, strict=True):
        if hasattr(old, "end_time"):
            assert abs((new.end_time - old.end_time).total_seconds()) <= 0.002
        if hasattr(old, "curve"):
            assert (new.repeat, new.edge_sounds) == (old.repeat, old.edge_sounds)


@pytest.mark.parametrize("path", ["own", *REAL], ids=lambda path: str(path)[-24:])
def test_a_map_survives_encoding_and_keeps_its_times_at_any_positions(path):
    content = TEXT.encode() if path == "own" else path.read_bytes()
    beatmap, before = osu.parse(content), objects(content)
    positions = Playfield(1).decode(torch.from_numpy(features(beatmap.points)[0])[None])[0].T.double().numpy()
    after = objects(rewrite(beatmap, positions, "New"))
    assert_same_rhythm(before, after)
    for old, new in zip(before, after, strict=True):
        assert new.position == old.position
        if hasattr(old, "curve"):
            assert new.curve.points == old.curve.points and new.length == pytest.approx(old.length, abs=1)
    random = np.random.default_rng(0).random(positions.shape)
    for scale in (500, 0):  # sliders far longer than the velocity limits allow, and of no length at all
        assert_same_rhythm(before, objects(rewrite(beatmap, scale * random, "New")))


def test_the_encoding_has_the_sixteen_kinds_with_anchor_times_and_distances():
    encoded = osu.parse(TEXT.encode()).points
    assert set(encoded[:, 4]) == set(range(16))
    head, anchor, end = encoded[1:4]  # a line of 70 px at 140 px per beat of 400 ms
    assert [head[2], anchor[2], end[2]] == [2500, 2700, 2700] and end[:2] - head[:2] == pytest.approx([70, 0])
    assert [anchor[3], end[3]] == pytest.approx([90, 20]) and encoded[0, 3] == pytest.approx(
        np.hypot(*encoded[0, :2] - [256, 192])
    )


def test_a_moved_slider_ends_where_it_was_asked_to_and_keeps_its_sounds():
    beatmap = osu.parse(TEXT.encode())
    positions = beatmap.points[:, :2].copy()
    positions[1:4] = [[0, 0], [300, 0], [210, 25]]
    written = slider.Beatmap.parse(rewrite(beatmap, positions, "New").decode())
    moved = written.hit_objects(stacking=False)[1]
    assert moved.length == pytest.approx(210, abs=4) and (written.version, written.title, written.beatmap_id) == (
        "New",
        "Test é",
        0,
    )
    added = written.timing_point_at(moved.time)
    assert added.parent and (added.volume, added.sample_type, added.sample_set) == (60, 2, 1)


def test_paths_have_their_closed_forms():
    half_circle = osu.polyline("P", np.array([[-100, 0], [0, 100], [100, 0]]))
    assert osu.position_at(half_circle, 25 * np.pi) == pytest.approx([-100 / 2**0.5, 100 / 2**0.5], abs=0.05)
    corner = osu.polyline("B", np.array([[0, 0], [30, 0], [30, 0], [30, 40]]))
    assert osu.position_at(corner, 50) == pytest.approx([30, 20]) and osu.position_at(corner, 80) == pytest.approx(
        [30, 50]
    )


VARIANTS = {
    "bom and crlf": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "old format": TEXT.replace("v14", "v3").replace("0,400,4,2,1,60,1,0", "0,400").replace("Mode: 0\n", ""),
    "fractions": TEXT + "10.5,20.25,30000.5,2,0,B|30.5:40.5|90.1:5,1,50\n",
    "huge beat": TEXT.replace("0,400,", "0,1e90,"),
    "nan beat": TEXT.replace("5500,-50,", "5000,NaN,4,1,2,80,1,0\n5500,NaN,"),
    "collinear arc": TEXT + "0,0,30000,2,0,P|50:50|100:100,1,70\n",
    "one circle": TEXT.partition("[HitObjects]")[0] + "[HitObjects]\n1,2,3,1,0\n",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_odd_maps_give_finite_windows_of_one_shape_and_write_back(name, tmp_path):
    data = open_data(DataConfig(data=str(put(tmp_path / "a.osu", VARIANTS[name].encode())), seq_len=32))
    batch = data.head(99)
    assert (
        batch.x.shape[1:] == (2, 32)
        and batch.context.shape[1:] == (32, 18)
        and batch.x.isfinite().all()
        and batch.context.isfinite().all()
    )
    beatmap = osu.parse(VARIANTS[name].encode())
    again = osu.parse(rewrite(beatmap, beatmap.points[:, :2] / 2, "New"))
    assert again.points[:, 2] == pytest.approx(beatmap.points[:, 2], abs=2)


def test_songs_archives_and_tracks_are_read_and_other_modes_are_skipped_with_reasons(tmp_path):
    for track in range(18):  # enough to be parsed in parallel
        put(tmp_path / f"Track{track:05d}/beatmaps/{track}.osu", osu_text(seed=track).encode())
    put(tmp_path / "Track00000/background.jpg", b"")
    with zipfile.ZipFile(tmp_path / "set.osz", "w") as archive:
        archive.writestr("inside.osu", TEXT)
    reasons = {"1.osu": "taiko", "2.osu": "catch", "3.osu": "mania", "cut.osu": "line 37", "bad.osz": "zip"}
    for name, text in zip(
        reasons, [*(osu_text(mode=m) for m in (1, 2, 3)), TEXT.rpartition(",12,0,")[0], "x"], strict=True
    ):
        put(tmp_path / name, text.encode())
    for _ in ("parsed", "cached"):
        data = open_data(DataConfig(data=str(tmp_path)))
        assert data.space.num_classes == 19 and all(
            word in data.skipped[str(tmp_path / name)] for name, word in reasons.items()
        )
    assert open_data(DataConfig(data=str(tmp_path), tracks="2-3")).space.classes == [
        f"Track0000{i}/beatmaps/{i}.osu" for i in (2, 3)
    ]


@pytest.mark.skipif(not SHARED.exists(), reason="no real maps")
def test_each_real_edge_case_is_read_or_skipped_with_a_reason():
    data = open_data(DataConfig(data=str(SHARED / "edge-cases"), max_skipped=1))
    assert len(data.maps) + len(data.skipped) == len(list(SHARED.glob("edge-cases/*"))) and all(data.skipped.values())
    assert "sample-beatmap-osu.osu" in data.maps and data.head(99).x.isfinite().all()


def test_training_windows_are_flipped_and_shifted_in_time(maps):
    data = open_data(DataConfig(data=str(maps), seq_len=16, stride=8))
    plain, changed = data.read(1), data.read(1, np.array([0.1, 0.9, 0.25, 0, 0], np.float32))
    assert np.allclose(changed.x, plain.x * [[-1], [1]]) and np.allclose(
        changed.context - plain.context, [25_000] + [0] * 17
    )
    assert np.allclose((plain.x.T + 1) * [256, 192], data.points(0)[8:24, :2], atol=1e-3)


def test_the_measures_are_zero_for_a_map_s_own_positions():
    source = osu.parse(TEXT.encode()).points
    error, shuffled, count, strays, placed = measure(source, source[:, :2])
    assert (error, count, strays, placed) == (0, len(source), 0, 12) and shuffled > 20 * count
    assert measure(source, source[:, :2] + [0, 500])[3] == 12


def test_a_run_writes_playable_maps_and_is_scored_on_held_out_ones(maps, tmp_path):
    run(*NANO, "--data", maps, "--seq_len", 16, "--max_steps", 3, "--lr", 5e-3, "--output_dir", tmp_path / "run")
    source = put(tmp_path / "Song [Normal].osu", osu_text(40).encode())
    flags = ("common.sample", tmp_path / "run", "--beatmap", source, "--steps", 2, "--num", 2)
    for out, style in (("named", "b [Hard].osu"), ("numbered", 1), ("other", 0)):
        run(*flags, "--out", tmp_path / out, "--labels", style)
    named, numbered, other = (
        [path.read_bytes() for path in sorted((tmp_path / out).iterdir())] for out in ("named", "numbered", "other")
    )
    assert named == numbered != other and len(set(named)) == 2
    for content in named:
        assert_same_rhythm(objects(source.read_bytes()), objects(content))
        assert all(0 <= o.position.x <= 512 and 0 <= o.position.y <= 384 for o in objects(content))
    result = run("common.eval_fid", tmp_path / "run", "--json", "--steps", 2)
    assert "does not apply" in result.err and result.json["fid"] is None and result.json["reference"].endswith("val")
    assert result.json["spacing_error"] > 0 and 0 < result.json["off_playfield"] < 1
    assert "taiko" in refused(
        *flags, "--out", tmp_path / "x", "--beatmap", put(tmp_path / "t.osu", osu_text(mode=1).encode())
    )
    with pytest.raises(UserError, match="takes images"):
        open_data(ImageConfig(data=str(maps)))
