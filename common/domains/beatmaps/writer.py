"""Writing new positions into a map's own text, so that everything else in it stays as it was."""

import bisect
from collections import defaultdict

import numpy as np

from common.domains.beatmaps import paths
from common.domains.beatmaps.points import Beatmap, control_slots, curve_kind, fields, milliseconds


def rewrite(beatmap: Beatmap, positions: np.ndarray, version: str) -> bytes:
    """The map with `positions` for its points, under the difficulty name `version`. Every time stays the same."""
    lines: list[str | None] = list(beatmap.lines)
    offsets = [milliseconds(point.offset) for _, point in beatmap.timing]
    added: dict[int, list[str]] = defaultdict(list)  # timing lines to put after a line
    last_time, last_timing, in_force = None, None, 1.0

    for number, item, first in beatmap.objects:
        parts = fields(beatmap.lines[number])
        if hasattr(item, "curve"):
            controls = positions[first + np.array(control_slots(item.curve.points))].round().astype(int)
            kind, time = curve_kind(beatmap.lines[number]), milliseconds(item.time)
            parts[5] = "|".join([kind, *(f"{x}:{y}" for x, y in controls[1:])])
            index = bisect.bisect_right(offsets, time) - 1
            if index >= 0 and item.length > 0:  # before the first timing point, no velocity can be set
                timing_line, point = beatmap.timing[index]
                velocity = float(np.clip(-100 / point.ms_per_beat, 0.1, 10)) if point.parent else 1.0
                in_force = in_force if index == last_timing else velocity
                end = positions[first + control_slots(item.curve.points)[-1] + 1]
                length = paths.length_to(paths.polyline(kind, controls), end, item.length)
                # The velocity that keeps the duration. Where the game forbids it, the length gives way.
                wanted = velocity if length == item.length else min(max(velocity * length / item.length, 0.1), 10.0)
                wanted = in_force if time == last_time else wanted
                if wanted != velocity:
                    parts[7] = f"{item.length * wanted / velocity:.12g}"
                if wanted != in_force:
                    added[timing_line].append(_inherited(fields(beatmap.lines[timing_line]), time, wanted))
                    if point.parent and offsets[index] == time:
                        lines[timing_line] = None
                last_time, last_timing, in_force = time, index, wanted
        if hasattr(item, "curve") or not hasattr(item, "end_time"):  # spinners stay in the centre
            parts[:2] = (str(round(value)) for value in positions[first])
            lines[number] = ",".join(parts)

    named = False
    for number in beatmap.sections.get("Metadata", []):
        key = beatmap.lines[number].partition(":")[0].strip()
        if key == "Version":
            lines[number], named = f"Version:{version}", True
        elif key == "BeatmapID":  # or the game would take it for the original
            lines[number] = "BeatmapID:0"
    if not named:
        metadata = beatmap.sections.get("Metadata")
        added[(metadata or beatmap.sections[""])[-1]] += [
            *([] if metadata else ["", "[Metadata]"]),
            f"Version:{version}",
        ]
    merged = (each for number, line in enumerate(lines) for each in (line, *added[number]) if each is not None)
    return "\r\n".join(merged).encode("utf-8", "surrogateescape")


def _inherited(active: list[str], time: float, velocity: float) -> str:
    """A timing line that sets the velocity, and keeps the sounds and kiai of the `active` one."""
    meter, sample_set, sample_index, volume, _, effects = [
        *active[2:8],
        *["4", "0", "0", "100", "1", "0"][len(active) - 2 :],
    ]
    return f"{time:.0f},{-100 / velocity:.12g},{meter},{sample_set},{sample_index},{volume},0,{int(effects) & 1}"
