"""The HTML report."""

import base64
import os
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from made_up import Blend, altered, bumps, forest
from sklearn.linear_model import LinearRegression

import tscf

X, y = bumps(channels=2)
RESULTS = tscf.Splice(forest(X, y), X).explain_batch(X[:6])
FAILED = altered(RESULTS[0], status="not_found", reason="It is too far.")


class Page(HTMLParser):
    def __init__(self, results, folder, **options):
        super().__init__()
        self.tags, self.text = [], ""
        tscf.report(results, folder / "page.html", **options)
        self.feed((folder / "page.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute, tag=None):
        return [
            has[attribute] for name, has in self.tags if attribute in has and tag in (None, name)
        ]


def test_the_page_opens_with_the_batch_and_then_has_every_series(tmp_path):
    page = Page([*RESULTS, FAILED], tmp_path)
    opening, rest = page.text.split("Each series")
    assert all(said in opening for said in ("6 of 7 series", "from 0 to 1", "It is too far."))
    assert all(line in rest for result in [*RESULTS, FAILED] for line in str(result).splitlines())
    assert page.values("class", "article") == ["valid"] * 6 + ["failed"]
    assert {link[1:] for link in page.values("href")} <= set(page.values("id"))
    assert all(source.startswith("data:") for source in page.values("src"))


def test_past_the_limit_the_page_keeps_failures_and_says_what_it_leaves_out(tmp_path):
    page = Page([*RESULTS, FAILED], tmp_path, max_series=4)
    assert page.values("id", "article") == ["row-0", "row-1", "row-2", "row-6"]
    assert "3 are left out" in page.text and "6 of 7 series" in page.text


def test_users_text_stays_text(tmp_path):
    odd = '"><u x="1">&amp;$\\bad{$\x01'
    frames = {
        f"{odd}{row}": pd.DataFrame(
            x.T, [f"{odd}{t:02}" for t in range(12)], [f"{odd}a", f"{odd}b"]
        )
        for row, x in enumerate(X)
    }
    table, labels = pd.concat(frames, names=[odd, odd + "t"]), np.array([odd, odd + "!"])[y]
    results = tscf.Splice(forest(X, labels), (table, labels)).explain_batch(table[:24])
    results.append(altered(results[0], status="not_found", reason=odd, method=odd, notes=(odd,)))
    page = Page(results, tmp_path, title=odd)
    assert "u" not in dict(page.tags) and page.text.count(odd[:-1]) > 10
    picture = ElementTree.fromstring(base64.b64decode(page.values("src")[0].split(",")[1]))
    assert odd[:-1] + r"\x01a" in picture.itertext()


def test_a_long_series_keeps_its_spikes_and_gaps_in_few_points(tmp_path):
    data = np.random.default_rng(0).uniform(size=(4, 20000)) + np.arange(4)[:, None] % 2
    x = data[0].copy()
    x[5000], x[10000:12000] = 50, np.nan
    result = Blend(lambda batch: batch[:, 0] > 1, data).check(x, x + (np.arange(20000) < 9))
    original = next(
        has["d"] for _, has in Page(result, tmp_path).tags if has.get("stroke") == "#222222"
    )
    points = np.array(re.findall(r"[ML]([\d.]+) ([\d.]+)", original), dtype=float)
    assert len(points) <= 600 and original.count("M") == 2
    assert points[points[:, 1].argmin(), 0] == pytest.approx(800 / 4, abs=800 / 200)


def test_ranges_errors_and_other_channels_share_a_page(tmp_path):
    class Broken(Blend):
        def search(self, query):
            raise RuntimeError("sensor overflow")

    rows, wish = X[:, 0], {"output_range": (None, [0.3, 9])}
    model = LinearRegression().fit(rows, rows[:, 3:5])
    with pytest.warns(tscf.NoCounterfactualWarning):
        broken = Broken(model, rows).explain_batch(rows[:1], **wish)
    page = Page(
        [*broken, *tscf.Splice(model, rows).explain_batch(rows[:4], **wish), *RESULTS], tmp_path
    )
    assert "sensor overflow" in page.text and "allowed range" in page.text
    assert len(page.values("src")) == 2 and not re.search(r"\bnan\b|\binf\b", str(page.tags))


def test_a_failed_write_leaves_the_old_page(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        Page(FAILED, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    with pytest.raises(ValueError, match="at least one"):
        Page([], tmp_path)
