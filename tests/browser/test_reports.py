"""A researcher's reports, in real Chromium."""

import pytest
from selenium.webdriver.common.by import By

import fedmq
from fedmq import Experiment
from support.browser import photograph
from support.commands import cli
from support.plans import Logistic

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


def test_a_studys_report_stands_alone(browser, cohort, tmp_path):
    study = cohort.study(tmp_path / "study", title=MARKUP, purpose="To learn.").where("a > b")
    study.flow(), study.table_one(["a", "b"], by="y"), study.glm(formula="value ~ a + b", family="gaussian")
    cli("study", "report", tmp_path / "study")
    browser.get((tmp_path / "study" / "report.html").as_uri())
    [figure] = browser.find_elements(By.TAG_NAME, "img")
    assert figure.get_property("naturalWidth") and browser.find_element(By.TAG_NAME, "h1").text == MARKUP
    photograph(browser, "study-report")


def test_a_runs_report_stands_alone(browser, cohort, tmp_path):
    options = {"holdout": 0.3, "validate": ["auc", "accuracy"], "dp": fedmq.DP(noise=2, delta=1e-5)}
    experiment = Experiment(Logistic(), cohort, tmp_path, schedule=fedmq.Sync(sample=2), **options)
    cli("run", "report", tmp_path)
    assert "No round is done yet" in (tmp_path / "report.html").read_text()
    experiment.run(8)
    accuracy = experiment.evaluate("accuracy", "auc").overall["accuracy"]
    cli("run", "report", tmp_path)
    browser.get((tmp_path / "report.html").as_uri())
    text = browser.find_element(By.TAG_NAME, "body").text
    wanted = [f"{accuracy:.4f}", f"{experiment.privacy_spent()['lyon']:.3f}", experiment._run.setup.plan_hash, "numpy"]
    assert all(words in text for words in wanted)
    assert browser.execute_script("return [...document.images].map(i => i.naturalWidth > 0)") == [True] * 5
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    photograph(browser, "report")
