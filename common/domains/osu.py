"""The .osu format: reading a beatmap as a sequence of points, and writing new positions into its text."""

import bisect
import itertools
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from common.errors import brief, require

OTHER_MODE = "not osu!standard"
PLAYFIELD = np.array([512.0, 384.0])
_CIRCLE, _SLIDER, _NEW_COMBO, _SPINNER = 1, 2, 4, 8  # the bits of a hit object's type


class Kind(IntEnum):
    """What a point is: a circle, an end of a spinner, or a slider's head, anchor or end.

    An anchor is named for its curve, and a RED one is a corner. An end is named for the slider's number of spans.
    """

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


# -------------------------------------------------------------------------------------------------------------- reading


def parse(content: bytes) -> Beatmap:
    """Parse an .osu file. Anything but a whole osu!standard map raises a ValueError with the reason."""
    slider = require("slider", "Reading beatmaps").beatmap
    lines = re.split(r"\r+\n|\r|\n", content.decode(json.detect_encoding(content), "surrogateescape"))
    start = r"osu file format v\d+|\[General\]"  # the game does without the first line
    if not re.match(start, "\n".join(lines[:50]).lstrip("\ufeff \t\n")):
        raise ValueError("it does not start with 'osu file format v...'")
    beatmap = Beatmap(lines, {}, [], [], np.zeros(0))
    section = ""
    for number, line in enumerate(map(str.strip, lines)):
        if line.startswith("[") and line.endswith("]"):
            section = line[1:-1]
        elif line and not line.startswith("//"):
            beatmap.sections.setdefault(section, []).append(number)
    mode = beatmap.setting("General", "Mode") or "0"
    if mode != "0":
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

    number = 0  # of the line being read, for the message
    rows: list[tuple[float, float, float, int]] = []
    try:
        stamped = []
        for number in beatmap.sections.get("TimingPoints", []):
            stamped.append((float(fields(lines[number])[0]), number))
        parent = None
        for _, number in sorted(stamped):
            clean = _clean_timing(fields(lines[number]))
            if clean and (parent or clean[6] == "1"):  # an inherited point needs a parent
                point = slider.TimingPoint.parse(",".join(clean), parent)
                parent = point.parent or point
                beatmap.timing.append((number, point))
        timing = [point for _, point in beatmap.timing]
        parsed = []
        for number in beatmap.sections["HitObjects"]:
            lines[number] = _with_length(lines[number])
            clean = _clean_object(fields(lines[number]))
            if int(clean[3]) & _SLIDER and not timing:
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


def _points(item: Any, line: str) -> list[tuple[float, float, float, int]]:
    """Return (x, y, time, kind) for each point of a circle, a spinner or a slider."""
    x, y = item.position
    start = milliseconds(item.time)
    new_combo = bool(int(fields(line)[3]) & _NEW_COMBO)
    if not hasattr(item, "end_time"):
        return [(x, y, start, Kind.CIRCLE + new_combo)]
    end = milliseconds(item.end_time)
    if not hasattr(item, "curve"):
        return [(x, y, start, Kind.SPINNER_START), (x, y, end, Kind.SPINNER_END)]

    controls = item.curve.points
    kind = curve_kind(line)
    slots = control_slots(controls)
    circular = Kind.PERFECT if len(controls) == 3 else Kind.BEZIER
    plain = {"L": Kind.RED, "C": Kind.CATMULL, "P": circular}.get(kind, Kind.BEZIER)
    points = [(x, y, start, Kind.HEAD + new_combo)]
    for slot in range(1, slots[-1] + 1):
        if slot == slots[-1]:
            anchor = Kind.LAST_ANCHOR
        elif slots.count(slot) > 1:
            anchor = Kind.RED
        else:
            anchor = plain
        control = controls[slots.index(slot)]
        points.append((control.x, control.y, start + (end - start) / item.repeat * slot / slots[-1], anchor))
    tail = position_at(polyline(kind, np.array(controls)), item.length)
    spans = Kind.END_1 + item.repeat - 1 if item.repeat <= 3 else Kind.END_EVEN + item.repeat % 2
    return [*points, (tail[0], tail[1], end, spans)]


def _clean_timing(parts: list[str]) -> list[str] | None:
    """Return a timing point's eight fields within the game's limits, or None if the game ignores it.

    Field 6 is 0 in an inherited point. Field 1 is the beat length, or in such a point, -100 over the velocity.
    """
    parts = [*parts, *["0", "", "4", "0", "0", "100", "", "0"][len(parts) :]]
    beat = float(parts[1])
    if beat < 0 or parts[6] == "0":
        parts[1] = repr(beat if -math.inf < beat < 0 else -100.0)
        parts[6] = "0"
    elif math.isnan(beat):
        return None
    else:
        parts[1] = repr(min(max(beat, 6.0), 60_000.0))
        parts[6] = "1"
    return parts[:8]


def _clean_object(parts: list[str]) -> list[str]:
    """Keep only the fields that place an object, as the whole numbers that `slider` insists on."""
    clean = [_whole(parts[0], 2**17), _whole(parts[1], 2**17), _whole(parts[2]), parts[3], "0"]
    if int(parts[3]) & _CIRCLE:
        return [*clean, "0:0:0:0:"]
    if int(parts[3]) & _SLIDER:
        kind, *controls = parts[5].split("|")
        if any(":" not in control for control in controls):
            raise ValueError("a slider that changes its kind of curve is not in the stable format")
        controls = [":".join(_whole(value, 2**17) for value in control.split(":")) for control in controls]
        if not 0 <= float(parts[7]) <= 1e6:
            raise ValueError(f"the slider's length is {parts[7]}")
        return [*clean, "|".join([kind, *controls]), str(max(1, int(parts[6]))), parts[7], "", "", "0:0:0:0:"]
    if int(parts[3]) & _SPINNER:
        return [*clean, _whole(parts[5]), "0:0:0:0:"]
    raise ValueError(f"type {parts[3]} is no circle, slider or spinner")


def _with_length(line: str) -> str:
    """Fill in the length of a slider that leaves it out, which is then as long as its path."""
    parts = fields(line)
    if not int(parts[3]) & _SLIDER or int(parts[3]) & _CIRCLE or "".join(parts[7:8]):
        return line
    kind, *controls = parts[5].split("|")
    path = polyline(kind, np.array([parts[:2], *(control.split(":") for control in controls)], float))
    length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    return ",".join([*parts[:6], "".join(parts[6:7]) or "1", f"{length:.6g}", *parts[8:]])


def _whole(text: str, limit: float = 2**31) -> str:
    value = float(text)
    if not abs(value) <= limit:
        raise ValueError(f"{text} is out of range")
    return str(int(value))


def fields(line: str) -> list[str]:
    """Split a line at its commas, without its comment."""
    return [field.strip() for field in line.partition("//")[0].split(",")]


def curve_kind(line: str) -> str:
    return fields(line)[5][:1]


def control_slots(controls: list[Any]) -> list[int]:
    """Number a slider's control points from its head. A repeated point keeps the number of the one before."""
    return list(itertools.accumulate((a != b for a, b in itertools.pairwise(controls)), initial=0))


def milliseconds(time: Any) -> float:
    return round(time.total_seconds() * 1000, 3)


def spacing(positions: np.ndarray) -> np.ndarray:
    """Return each point's distance from the one before. The first is measured from the playfield's centre."""
    return np.linalg.norm(np.diff(positions, axis=0, prepend=PLAYFIELD[None] / 2), axis=1)


# -------------------------------------------------------------------------------------------------------------- writing


def rewrite(beatmap: Beatmap, positions: np.ndarray, version: str) -> bytes:
    """Write new `positions` and the difficulty name `version` into a map's own text.

    Every time, and everything else in the text, stays as it was.
    """
    lines: list[str | None] = list(beatmap.lines)
    offsets = [milliseconds(point.offset) for _, point in beatmap.timing]
    added: dict[int, list[str]] = defaultdict(list)  # timing lines to put after a line
    last_time = last_timing = None  # of the slider before
    in_force = 1.0  # the velocity

    for number, item, first in beatmap.objects:
        parts = fields(beatmap.lines[number])
        if hasattr(item, "curve"):
            controls = positions[first + np.array(control_slots(item.curve.points))].round().astype(int)
            kind = curve_kind(beatmap.lines[number])
            time = milliseconds(item.time)
            parts[5] = "|".join([kind, *(f"{x}:{y}" for x, y in controls[1:])])
            index = bisect.bisect_right(offsets, time) - 1
            if index >= 0 and item.length > 0:  # before the first timing point, no velocity can be set
                timing_line, point = beatmap.timing[index]
                velocity = float(np.clip(-100 / point.ms_per_beat, 0.1, 10)) if point.parent else 1.0
                if index != last_timing:
                    in_force = velocity
                end = positions[first + control_slots(item.curve.points)[-1] + 1]
                length = length_to(polyline(kind, controls), end, item.length)
                # The velocity that keeps the duration. Where the game forbids it, the length gives way.
                if time == last_time:  # two sliders at one time share a velocity
                    wanted = in_force
                elif length == item.length:
                    wanted = velocity
                else:
                    wanted = min(max(velocity * length / item.length, 0.1), 10.0)
                if wanted != velocity:
                    parts[7] = f"{item.length * wanted / velocity:.12g}"
                if wanted != in_force:
                    added[timing_line].append(_inherited(fields(beatmap.lines[timing_line]), time, wanted))
                    if point.parent and offsets[index] == time:
                        lines[timing_line] = None
                last_time, last_timing = time, index
                in_force = wanted
        if hasattr(item, "curve") or not hasattr(item, "end_time"):  # spinners stay in the centre
            parts[:2] = (str(round(value)) for value in positions[first])
            lines[number] = ",".join(parts)

    named = False
    for number in beatmap.sections.get("Metadata", []):
        key = beatmap.lines[number].partition(":")[0].strip()
        if key == "Version":
            lines[number] = f"Version:{version}"
            named = True
        elif key == "BeatmapID":  # or the game would take it for the original
            lines[number] = "BeatmapID:0"
    if not named:
        if metadata := beatmap.sections.get("Metadata"):
            added[metadata[-1]].append(f"Version:{version}")
        else:
            added[beatmap.sections[""][-1]] += ["", "[Metadata]", f"Version:{version}"]
    merged = (text for number, line in enumerate(lines) for text in (line, *added[number]) if text is not None)
    return "\r\n".join(merged).encode("utf-8", "surrogateescape")


def _inherited(active: list[str], time: float, velocity: float) -> str:
    """Make a timing line that sets the velocity, and keeps the sounds and kiai of the `active` one."""
    defaults = ["4", "0", "0", "100", "1", "0"]
    meter, sample_set, sample_index, volume, _, effects = active[2:8] + defaults[len(active) - 2 :]
    return f"{time:.0f},{-100 / velocity:.12g},{meter},{sample_set},{sample_index},{volume},0,{int(effects) & 1}"


# ------------------------------------------------------------------------------------------------------ a slider's path


def polyline(kind: str, controls: np.ndarray) -> np.ndarray:
    """Return (n, 2) points, at least two, along a whole curve of kind L, P, C or B.

    Those stand for linear, perfect circle, Catmull-Rom and Bézier.
    """
    controls = np.asarray(controls, np.float64)
    if kind == "L" or len(controls) < 3:
        return np.concatenate([controls[:1], controls])
    if kind == "P" and len(controls) == 3 and (arc := _arc(*controls)) is not None:
        return arc
    if kind == "C":
        padded = np.concatenate([controls[:1], controls, 2 * controls[-1:] - controls[-2:-1]])
        spans = (padded[i : i + 4] for i in range(len(controls) - 1))
        return np.concatenate([_bezier(np.array([b, b + (c - a) / 6, c - (d - b) / 6, c])) for a, b, c, d in spans])
    corners = np.flatnonzero((controls[1:] == controls[:-1]).all(axis=1)) + 1  # a repeated point starts a new curve
    return np.concatenate([_bezier(controls[a:b]) for a, b in itertools.pairwise([0, *corners, len(controls)])])


def _bezier(controls: np.ndarray) -> np.ndarray:
    t = np.linspace(0, 1, 2 if len(controls) < 3 else 64)[:, None, None]
    points = np.broadcast_to(controls, (len(t), *controls.shape))
    while points.shape[1] > 1:  # de Casteljau
        points = (1 - t) * points[:, :-1] + t * points[:, 1:]
    return points[:, 0]


def _arc(*controls: np.ndarray) -> np.ndarray | None:
    """Return points along the circle through three points, or None if they are collinear."""
    a, b, c = (complex(*point) for point in controls)
    turn = ((b - a).conjugate() * (c - a)).imag
    if abs(turn) < 1e-3:
        return None
    centre = a + (abs(b - a) ** 2 * (c - a) - abs(c - a) ** 2 * (b - a)) / (2j * turn)
    sweep = np.sign(turn) * (np.sign(turn) * np.angle((c - centre) / (a - centre)) % (2 * np.pi))
    points = centre + (a - centre) * np.exp(1j * np.linspace(0, sweep, 128))
    return np.stack([points.real, points.imag], axis=1)


def _arc_lengths(line: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.linalg.norm(np.diff(line, axis=0), axis=1).cumsum()])


def position_at(line: np.ndarray, length: float) -> np.ndarray:
    """Return the point at an arc length along a path, as the game measures it. Past its end, it goes straight on."""
    along = _arc_lengths(line)
    if length > along[-1] > 1e-6:
        before = line[np.flatnonzero(along < along[-1] - 1e-9)[-1]]
        return line[-1] + (line[-1] - before) / np.linalg.norm(line[-1] - before) * (length - along[-1])
    return np.array([np.interp(length, along, line[:, axis]) for axis in (0, 1)])


def length_to(line: np.ndarray, target: np.ndarray, usual: float) -> float:
    """Return the length at which a path comes closest to `target`. Near ties, as on a loop, go towards `usual`."""
    along = _arc_lengths(line)
    lengths = np.linspace(0, along[-1], int(min(2 * along[-1], 20_000)) + 2)
    misses = np.hypot(*(np.interp(lengths, along, line[:, axis]) - target[axis] for axis in (0, 1)))
    if np.linalg.norm(position_at(line, usual) - target) <= misses.min() + 0.25:
        return usual
    close = lengths[misses <= misses.min() + 0.25]
    return float(close[np.abs(close - usual).argmin()])
