"""The report in the programs that read it: Chromium and Graphviz."""

import json
import os
import re
import subprocess
from html import unescape

import pytest
from ledgers import HOSTILE, write_hostile_farm, write_large_farm

from fsdispatch import Farm
from fsdispatch.views.report.writing import write_report

pytestmark = pytest.mark.lab

# The report allows no script, so a page around it takes the measurements.
PROBE = """<!doctype html><iframe src="report.html" width="%d" height="800"></iframe><pre></pre>
<script>onload = () => {
  const page = frames[0].document, root = page.documentElement;
  const planted = page.createElement("script");
  planted.textContent = "document.title = 'ran'";
  page.body.append(planted);
  document.querySelector("pre").textContent = JSON.stringify({
    overflow: root.scrollWidth - root.clientWidth,
    background: frames[0].getComputedStyle(page.body).backgroundColor,
    plot: page.querySelector(".plot").getBoundingClientRect().width,
    lanes: page.querySelectorAll(".lane").length,
    active: page.querySelectorAll("script, img").length - 1,
    title: page.title,
    text: page.body.innerText,
  });
}</script>"""


def browse(folder, *, width, dark):
    write_report(Farm(folder / "flags").folder, str(folder / "report.html"))
    (folder / "probe.html").write_text(PROBE % width)
    quiet = ["quic", "gpu", "background-networking", "component-update", "sync"]
    argv = [
        *("chromium", "--headless", "--no-first-run", "--allow-file-access-from-files"),
        *(f"--disable-{feature}" for feature in quiet),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={folder / 'profile'}",
        f"--blink-settings=preferredColorScheme={int(not dark)}",
        *("--dump-dom", (folder / "probe.html").as_uri()),
    ]
    dom = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=100).stdout
    return json.loads(unescape(re.search("<pre>(.*?)</pre>", dom)[1]))


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


def test_hostile_text_is_shown_as_text_on_a_narrow_dark_screen(tmp_path):
    write_hostile_farm(tmp_path / "flags")
    seen = browse(tmp_path, width=375, dark=True)
    assert HOSTILE in seen["text"]
    assert (seen["active"], seen["overflow"]) == (0, 0)
    assert seen["title"].startswith("Finished with failures")
    assert 0 < brightness(seen["background"]) < 40
    assert seen["plot"] > 180


def test_a_million_tasks_on_200_slaves_open_in_a_light_window(tmp_path):
    write_large_farm(tmp_path / "flags", tasks=1_000_000, slaves=200, per_ticket=50)
    seen = browse(tmp_path, width=1200, dark=False)
    assert "999,960 of 1,000,000 done, 40 failed" in seen["text"]
    assert (seen["lanes"], seen["overflow"]) == (200, 0)
    assert brightness(seen["background"]) > 220
    assert (tmp_path / "report.html").stat().st_size < 300_000


def test_graphviz_draws_names_as_they_are(tmp_path):
    write_hostile_farm(tmp_path / "flags")
    write_report(Farm(tmp_path / "flags").folder, str(tmp_path / "graph.dot"))
    drawn = subprocess.run(
        ["dot", "-Tjson", tmp_path / "graph.dot"], capture_output=True, check=True
    )
    nodes = json.loads(drawn.stdout)["objects"]
    assert (len(nodes), drawn.stderr) == (4, b"")
    assert f"Job 1: {HOSTILE}" in [step.get("text") for node in nodes for step in node["_ldraw_"]]
