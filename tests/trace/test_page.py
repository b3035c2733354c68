import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from legato.oracle.trace.outputs import write_output
from legato.oracle.trace.summary import table
from legato.oracle.trace.timeline import GAP_COLOUR, STATE_COLOURS, STATES

GUTTER, TOP, ROW = 64, 62, 48  # of the chart, when it has few tracks
NEXT_FRAME = "() => new Promise(requestAnimationFrame)"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a trace's page, which must raise no error and ask for no other file."""
    path, errors, requests = tmp_path / "trace.html", [], []
    page = browser.new_page(viewport={"width": 1112, "height": 900}, offline=True)  # a plot 1,000 wide
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_trace(trace):
        write_output(trace, path)
        page.goto(path.as_uri())
        return page

    yield open_trace
    page.close()
    assert (errors, requests) == ([], [path.as_uri()])


def point_at(page, fraction, row):
    """Moves the mouse to a fraction of the plot's width, on a track."""
    box = page.locator("#chart").bounding_box()
    page.mouse.move(
        box["x"] + GUTTER + fraction * (box["width"] - GUTTER), box["y"] + TOP + (row + 0.5) * ROW
    )


def colour_at(page, fraction, row):
    page.evaluate(NEXT_FRAME)
    read = "(chart, [x, y]) => [...chart.getContext('2d').getImageData(x, y, 1, 1).data]"
    pixel = page.locator("#chart").evaluate(read, [GUTTER + fraction * 1000, TOP + (row + 0.5) * ROW])
    return "#" + bytes(pixel[:3]).hex()


def test_the_page_shows_the_legend_the_summary_and_each_state_in_its_place(show, small_trace):
    page = show(small_trace)
    expect(page.locator("#legend li")).to_have_text(list(STATES))
    expect(page.locator("th, td")).to_have_text([cell for row in table(small_trace) for cell in row])
    expect(page.locator("#findings")).to_contain_text("tracing costs +2.0%")
    colours = [colour_at(page, fraction, row=1) for fraction in (0.05, 0.2, 0.38, 0.42)]
    assert colours == [*STATE_COLOURS, "#ffffff"]


def test_a_bar_above_the_tracks_marks_the_routing_gap(show, expert_trace):
    page, just_above = show(expert_trace), -0.5 - 4 / ROW
    marked = [colour_at(page, fraction, just_above) == GAP_COLOUR for fraction in (0.19, 0.21, 0.44, 0.46)]
    assert marked == [False, True, True, False]


def test_hovering_describes_the_task_under_the_pointer(show, small_trace):
    page = show(small_trace)
    point_at(page, 0.7, row=1)
    expect(page.locator("#tooltip > div")).to_have_text(
        [
            "SM 1: DOWN of layer 0 [2:4]",
            "46.00 µs, from 44.00 to 90.00",
            "8.00 µs waiting for inputs",
            "30.00 µs waiting for weights or KV",
            "8.00 µs computing",
        ]
    )
    point_at(page, 0.42, row=1)
    expect(page.locator("#tooltip")).to_be_hidden()


def test_a_line_parts_the_ranks_and_hovering_names_them(show, ranks_trace):
    page = show(ranks_trace)
    assert [colour_at(page, 0.5, row - 0.5 - 1 / ROW) for row in (1, 2)] == ["#ffffff", "#1c2430"]
    point_at(page, 0.95, row=2)
    expect(page.locator("#tooltip")).to_contain_text("rank 1, SM 0: SUM_DOWN of layer 0")


def test_the_wheel_zooms_about_the_pointer_and_a_drag_pans(show, small_trace):
    page = show(small_trace)
    shown = page.locator("#range")
    point_at(page, 0.4, row=0)
    page.mouse.wheel(0, -500)
    expect(shown).to_have_text("30.00 to 55.00 µs")
    assert colour_at(page, 0.7, row=0) == STATE_COLOURS[2]
    point_at(page, 0.7, row=0)
    expect(page.locator("#tooltip")).to_contain_text("SM 0: ATTEND")

    page.mouse.down()
    point_at(page, 0.3, row=0)
    page.mouse.up()
    expect(shown).to_have_text("40.00 to 65.00 µs")
    page.get_by_role("button", name="Whole step").click()
    expect(shown).to_have_text("0.00 to 100.00 µs")


def test_keys_move_the_view_but_never_beyond_the_step(show, small_trace):
    page = show(small_trace)
    for key in ("-", "+", "ArrowRight", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#range")).to_have_text("50.00 to 100.00 µs")


def test_a_models_name_stays_text(show, small_trace):
    name = '</script><!--<script><b id="bold">&amp; $data 模型'
    page = show(replace(small_trace, model=name))
    expect(page.locator("h1")).to_have_text(name)
    expect(page).to_have_title(re.compile(re.escape(name)))
    expect(page.locator("#bold")).to_have_count(0)


def test_a_full_gpu_is_drawn_in_far_fewer_calls_than_it_has_tasks(show, large_trace):
    page = show(large_trace)
    redraw = """async () => {
        const pen = CanvasRenderingContext2D.prototype;
        let calls = 0;
        for (const name of ["drawImage", "fillRect", "fillText", "lineTo", "rect", "strokeRect"]) {
            const draw = pen[name];
            pen[name] = function (...all) { calls++; return draw.apply(this, all); };
        }
        dispatchEvent(new Event("resize"));
        await new Promise(requestAnimationFrame);
        return calls;
    }"""
    assert 0 < page.evaluate(redraw) < sum(map(len, large_trace.tracks)) / 20
