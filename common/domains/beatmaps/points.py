"""Reading an .osu file as a sequence of points."""

import itertools
import json
import math
import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from common.domains.beatmaps import paths
from common.errors import brief, require

OTHER_MODE = "not osu!standard"
PLAYFIELD = np.array([512.0, 384.0])


class Kind(IntEnum):
    CIRCLE, CIRCLE_NEW_COMBO, SPINNER_START, SPINNER_END, HEAD, HEAD_NEW_COMBO = range(6)
    BEZIER, PERFECT, CATMULL, RED, LAST_ANCHOR = range(6, 11)
    END_1, END_2, END_3, END_EVEN, END_ODD = range(11, 16)


PLACED = (Kind.CIRCLE, Kind.CIRCLE_NEW_COMBO, Kind.HEAD, Kind.HEAD_NEW_COMBO)  # the points that a player must hit


@dataclass
class Beatmap:
    lines: list[str]
    sections: dict[str, list[int]]  # the numbers of each section's lines, less blanks and comments
    timing: list[tuple[int, Any]]  # (line number, slider.TimingPoint), by time
    objects: list[tuple[int, Any, int]]  # (line number, slider's hit object, index of its first point), by time
    points: np.ndarray  # (n, 5): x, y, time in ms, distance to the previous point, Kind

    def setting(self, section: str, key: str, default: str = "") -> str:
        pairs = (self.lines[number].partition(":") for number in self.sections.get(section, []))
        return next((value.strip() for name, _, value in pairs if name.strip() == key), default)


def fields(line: str) -> list[str]:
    return [field.strip() for field in line.partition("//")[0].split(",")]


def control_slots(controls: list[Any]) -> list[int]:
    """For each control point, the head included, which of the slider's points it is. A repeat is the same point."""
    return list(itertools.accumulate((a != b for a, b in itertools.pairwise(controls)), initial=0))


def curve_kind(line: str) -> str:
    return fields(line)[5][:1]


def parse(content: bytes) -> Beatmap:
    """Raises ValueError, with the reason, for anything but a whole osu!standard map."""
    slider = require("slider", "Reading beatmaps").beatmap
    lines = re.split(r"\r+\n|\r|\n", content.decode(json.detect_encoding(content), "surrogateescape"))
    start = r"osu file format v\d+|\[General\]"  # the game does without the first line
    if not re.match(start, "\n".join(lines[:50]).lstrip("\ufeff \t\n")):
        raise ValueError("it does not start with 'osu file format v...'")
    beatmap, section = Beatmap(lines, {}, [], [], np.zeros(0)), ""
    for number, line in enumerate(map(str.strip, lines)):
        if line.startswith("[") and line.endswith("]"):
            section = line[1:-1]
        elif line and not line.startswith("//"):
            beatmap.sections.setdefault(section, []).append(number)
    if (mode := beatmap.setting("General", "Mode") or "0") != "0":
        name = {"1": "taiko", "2": "catch", "3": "mania"}.get(mode, f"mode {mode}")
        raise ValueError(f"it is a {name} map, {OTHER_MODE}")
    if "HitObjects" not in beatmap.sections:
        raise ValueError("it has no hit objects")
    try:
        multiplier = float(beatmap.setting("Difficulty", "SliderMultiplier") or "1.4")
    except ValueError:
        multiplier = math.nan
    if not 0 < multiplier < math.inf:
        raise ValueError("its SliderMultiplier is not a positive number")

    number = 0
    rows: list[tuple[float, float, float, int]] = []
    try:
        stamped = []
        for number in beatmap.sections.get("TimingPoints", []):
            stamped.append((float(fields(lines[number])[0]), number))
        parent = None
        for _, number in sorted(stamped):
            if (clean := _clean_timing(fields(lines[number]))) and (parent or clean[6] == "1"):
                point = slider.TimingPoint.parse(",".join(clean), parent)
                parent = point.parent or point
                beatmap.timing.append((number, point))
        timing, parsed = [point for _, point in beatmap.timing], []
        for number in beatmap.sections["HitObjects"]:
            lines[number] = _with_length(lines[number])
            clean = _clean_object(fields(lines[number]))
            if int(clean[3]) & 2 and not timing:
                raise ValueError("a slider needs a timing point, and there is none")
            parsed.append((number, slider.HitObject.parse(",".join(clean), timing, multiplier, 1.0)))
        for number, item in sorted(parsed, key=lambda pair: pair[1].time):
            beatmap.objects.append((number, item, len(rows)))
            rows += _points(item, lines[number])
    except (ValueError, IndexError, ArithmeticError, NameError) as error:
        raise ValueError(f"line {number + 1} cannot be read ({brief(error)})") from None
    x, y, time, kind = np.array(rows, np.float64).T
    beatmap.points = np.stack([x, y, time, spacing(np.stack([x, y], axis=1)), kind], axis=1)
    return beatmap


def spacing(positions: np.ndarray) -> np.ndarray:
    """Each point's distance from the one before; the first's from the centre."""
    return np.linalg.norm(np.diff(positions, axis=0, prepend=PLAYFIELD[None] / 2), axis=1)


def _whole(text: str, limit: float = 2**31) -> str:
    if not abs(value := float(text)) <= limit:
        raise ValueError(f"{text} is out of range")
    return str(int(value))


def _clean_timing(parts: list[str]) -> list[str] | None:
    """All eight fields, with the beat length within the game's limits. None for a point that the game ignores."""
    parts = [*parts, *["0", "", "4", "0", "0", "100", "", "0"][len(parts) :]]
    beat = float(parts[1])
    if beat < 0 or parts[6] == "0":
        parts[1], parts[6] = repr(beat if -math.inf < beat < 0 else -100.0), "0"
    elif math.isnan(beat):
        return None
    else:
        parts[1], parts[6] = repr(min(max(beat, 6.0), 60_000.0)), "1"
    return parts[:8]


def _with_length(line: str) -> str:
    """A slider that leaves out its length is as long as its path."""
    parts = fields(line)
    if not int(parts[3]) & 2 or int(parts[3]) & 1 or "".join(parts[7:8]):
        return line
    kind, *controls = parts[5].split("|")
    path = paths.polyline(kind, np.array([parts[:2], *(control.split(":") for control in controls)], float))
    length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    return ",".join([*parts[:6], "".join(parts[6:7]) or "1", f"{length:.6g}", *parts[8:]])


def _clean_object(parts: list[str]) -> list[str]:
    """Only the fields that place an object, as the whole numbers that `slider` insists on."""
    clean = [_whole(parts[0], 2**17), _whole(parts[1], 2**17), _whole(parts[2]), parts[3], "0"]
    if int(parts[3]) & 1:
        return [*clean, "0:0:0:0:"]
    if int(parts[3]) & 2:
        kind, *controls = parts[5].split("|")
        if any(":" not in control for control in controls):
            raise ValueError("a slider that changes its kind of curve is not in the stable format")
        controls = [":".join(_whole(value, 2**17) for value in control.split(":")) for control in controls]
        if not 0 <= float(parts[7]) <= 1e6:
            raise ValueError(f"the slider's length is {parts[7]}")
        return [*clean, "|".join([kind, *controls]), str(max(1, int(parts[6]))), parts[7], "", "", "0:0:0:0:"]
    if int(parts[3]) & 8:
        return [*clean, _whole(parts[5]), "0:0:0:0:"]
    raise ValueError(f"type {parts[3]} is no circle, slider or spinner")


def milliseconds(time: Any) -> float:
    return round(time.total_seconds() * 1000, 3)


def _points(item: Any, line: str) -> list[tuple[float, float, float, int]]:
    (x, y), start, new_combo = item.position, milliseconds(item.time), bool(int(fields(line)[3]) & 4)
    if not hasattr(item, "end_time"):
        return [(x, y, start, Kind.CIRCLE + new_combo)]
    end = milliseconds(item.end_time)
    if not hasattr(item, "curve"):
        return [(x, y, start, Kind.SPINNER_START), (x, y, end, Kind.SPINNER_END)]

    controls, kind = item.curve.points, curve_kind(line)
    slots = control_slots(controls)
    plain = {"L": Kind.RED, "C": Kind.CATMULL, "P": Kind.PERFECT if len(controls) == 3 else Kind.BEZIER}.get(
        kind, Kind.BEZIER
    )
    points = [(x, y, start, Kind.HEAD + new_combo)]
    for slot in range(1, slots[-1] + 1):
        anchor = Kind.LAST_ANCHOR if slot == slots[-1] else Kind.RED if slots.count(slot) > 1 else plain
        control = controls[slots.index(slot)]
        points.append((control.x, control.y, start + (end - start) / item.repeat * slot / slots[-1], anchor))
    tail = paths.position_at(paths.polyline(kind, np.array(controls)), item.length)
    spans = Kind.END_1 + item.repeat - 1 if item.repeat <= 3 else Kind.END_EVEN + item.repeat % 2
    return [*points, (tail[0], tail[1], end, spans)]
