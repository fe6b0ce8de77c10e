"""The command that proves a GPU, in miniature. Its figures mean nothing here."""

import math
import re
import subprocess
import sys

import pytest

from benchmarks.curves import Point, time_to_reach
from benchmarks.plain_dit import PlainDiT

from helpers import ROOT


def test_the_peer_has_the_published_parameter_count():
    assert sum(p.numel() for p in PlainDiT(12, 384, 6, 2).parameters()) == 32_865_056


def test_the_gpu_command_reports_every_contender_and_both_racers_with_their_pictures(images, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--data", images, "--out", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = (tmp_path / "report.md").read_text()
    assert len(re.findall(r"^\|.* \d+\.\d\d× ", report, re.MULTILINE)) == 3
    assert re.findall(r"^\| (\w+) \| 2 \|", report, re.MULTILINE) == ["default", "paper"]
    assert [(tmp_path / path).is_file() for path in re.findall(r"!\[.*\]\((.*)\)", report)] == [True] * 2


def test_the_time_to_a_goal_is_exact_on_a_power_law():
    curve = [Point(seconds, 100 / seconds**0.5, 0) for seconds in (1, 10, 1000)]
    assert time_to_reach(5, curve) == pytest.approx(400) and math.isnan(time_to_reach(1, curve))
