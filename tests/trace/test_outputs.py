import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from legato.oracle.trace.outputs import check_output, write_output
from legato.oracle.trace.perfetto import render_events
from legato.oracle.trace.timeline import GAP_COLOUR, STATE_COLOURS, STATES


def slices_by_track(trace):
    """Each slice's name, start and end, truncated to nanoseconds."""
    events = json.loads(render_events(trace))["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            start, length = int(event["ts"] * 1e3), int(event["dur"] * 1e3)
            slices[names[event["tid"]]].append((event["name"], start, start + length))
    return slices


def test_perfetto_gets_a_track_for_the_stages_and_for_each_sm(small_trace):
    slices = slices_by_track(small_trace)
    assert list(slices) == ["Stages", "SM 0", "SM 1"]
    assert slices["Stages"] == [("QKV", 0, 40_000), ("ATTEND", 40_000, 50_000), ("DOWN", 50_000, 100_000)]
    assert slices["SM 1"][:4] == [
        ("QKV", 0, 40_000),
        ("waiting for inputs", 0, 10_000),
        ("waiting for weights or KV", 10_000, 35_000),
        ("computing", 35_000, 40_000),
    ]


def test_perfetto_names_each_ranks_sms(ranks_trace):
    slices = slices_by_track(ranks_trace)
    assert list(slices) == ["Stages", "rank 0, SM 0", "rank 0, SM 1", "rank 1, SM 0", "rank 1, SM 1"]
    assert slices["rank 1, SM 0"][-3:-1] == [("SUM_DOWN", 88_000, 100_000), (STATES[0], 88_000, 92_000)]


def test_states_nest_in_their_tasks_to_the_nanosecond(large_trace):
    for slices in slices_by_track(replace(large_trace, tracks=large_trace.tracks[:16])).values():
        task_end = state_end = 0
        for name, start, end in slices:
            if name in STATES:
                assert state_end == start < end <= task_end
                state_end = end
            else:
                assert task_end <= start < end
                state_end, task_end = start, end


def test_the_picture_gives_each_state_its_share_of_the_area(small_trace, tmp_path):
    write_output(replace(small_trace, model=r"$\not{maths$"), tmp_path / "step.png")
    pixels = imread(tmp_path / "step.png")[..., :3]
    areas = np.array([(abs(pixels - to_rgb(colour)).max(-1) < 0.01).sum() for colour in STATE_COLOURS])
    times = np.sum([span.split for track in small_trace.tracks for span in track], axis=0)
    assert areas / areas.sum() == pytest.approx(times / times.sum(), abs=0.01)


def test_the_picture_of_a_full_gpu_shows_every_state_within_its_margins(large_trace, tmp_path):
    path = tmp_path / "step.png"
    write_output(large_trace, path)
    pixels = imread(path)[..., :3]
    assert path.stat().st_size < 500_000  # small enough for a README
    assert all(edge.min() == 1 for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]))
    for colour in STATE_COLOURS:
        assert (abs(pixels - to_rgb(colour)).max(-1) < 0.01).mean() > 0.01


def test_perfetto_and_the_picture_show_the_routing_gap(expert_trace, tmp_path):
    assert slices_by_track(expert_trace)["Routing"] == [("routing gap", 20_000, 45_000)]
    write_output(expert_trace, tmp_path / "step.png")
    pixels = imread(tmp_path / "step.png")[..., :3]
    longest_line = (abs(pixels - to_rgb(GAP_COLOUR)).max(-1) < 0.01).mean(axis=1).max()
    assert longest_line == pytest.approx(0.25 * 0.9, abs=0.005)  # the chart takes 90% of the width


def test_checking_a_path_neither_makes_a_file_nor_changes_one(tmp_path):
    (tmp_path / "old.json").write_text("kept")
    for name in ("old.json", "new.HTML"):
        check_output(tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "kept"}
