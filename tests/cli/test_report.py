import base64
import csv
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import melding
from melding.cli import main
from melding.report import to_html

NAMES = ["<b>", "=1+1", "$x^$", '@A1 & "日本"']
SPECIFICATION = """
title = "<b>"
seed = 1
sweep = "<b>"
shortcuts = "=1+1"

[submodels."<b>"]
draws = "a.csv"
shared = { "$x^$" = "mu", "=1+1" = "nu" }
prior = "normal(0, 2)"

[submodels."=1+1"]
draws = "b.csv"
shared = { "$x^$" = "mu", "=1+1" = "nu" }
prior = "normal(0, 3)"

[poolings.'@A1 & "日本"']
rule = "logarithmic"
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(1)
    for name, mean in (("a", 0), ("b", 0.3)):
        draws = pd.DataFrame(rng.normal(mean, 0.5, (2000, 3)), columns=["mu", "nu", "<b>"])
        draws.to_csv(folder / f"{name}.csv", index=False)
    (folder / "meld.toml").write_text(SPECIFICATION, encoding="utf-8")
    assert main(["run", str(folder / "meld.toml"), "-q"]) == 0
    return folder / "meld-results"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.add(data.strip())


def test_names_stay_text_in_every_plot_of_a_self_contained_page(results):
    html = (results / "report.html").read_text(encoding="utf-8")
    page = Page(html)
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    assert "could not be drawn" not in html and not page.tags & {"b", "script", "link"}
    images = [base64.b64decode(a.split(",")[1]) for a in page.addresses if a.startswith("data:")]
    texts = [" ".join(ElementTree.fromstring(image).itertext()) for image in images]
    assert len(texts) == 8 and all("=1+1" in text for text in texts)
    assert all(name in " ".join(texts) for name in NAMES)


def test_no_cell_of_any_table_is_a_formula(results):
    texts = set()
    for path in results.glob("*.csv"):
        with path.open(encoding="utf-8", newline="") as file:
            rows = csv.reader(file)
            texts |= {cell for row in rows for cell in row if not re.fullmatch(r"[-+.\de]+", cell)}
    assert {"'=1+1", "'=1+1::<b>", "<b>", "$x^$", f"'{NAMES[3]}"} <= texts
    assert not [text for text in texts if text.startswith(("=", "+", "-", "@"))]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_shows_names_as_text(results, tmp_path):
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = [
        "chromium",
        *options,
        f"--user-data-dir={tmp_path}",
        (results / "report.html").as_uri(),
    ]
    page = Page(
        subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    )
    assert set(NAMES) <= page.texts and "b" not in page.tags


def test_a_prior_that_disagrees_is_named_in_words():
    doubtful = melding.Submodel.from_summary("far", ["x"], 1.7, (0, 3.4), prior=stats.norm(6, 1.5))
    vague = melding.Submodel.from_summary("near", ["x"], 0, (-1, 1), prior=stats.norm(0, 9))
    meld, quiet = melding.Meld([doubtful, vague]), {"random_seed": 1, "progressbar": False}
    page = to_html(meld.sample(**quiet), conflict=meld.conflict(**quiet))
    assert "The prior of far disagrees" in page and "The prior of near" not in page
