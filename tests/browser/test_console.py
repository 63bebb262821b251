"""The owner's console, by keyboard in real Chromium, beside a running node."""

import time

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

import fedmq
from fedmq import Experiment
from support import table, until
from support.browser import console, photograph
from support.commands import cli, offer
from support.plans import Linear, Logistic
from support.trial import in_background

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


class Owner:
    """Uses Tab, Enter and the letter keys, and nothing else."""

    def __init__(self, browser, url):
        self.browser = browser
        browser.get(url)

    @property
    def text(self):
        return self.browser.find_element(By.TAG_NAME, "main").text

    def tab_to(self, label):
        script = "const e = document.activeElement; return e.tagName == 'BODY' ? '' : (e.labels?.[0] ?? e).innerText"
        for _ in range(80):
            ActionChains(self.browser).send_keys(Keys.TAB).perform()
            if self.browser.execute_script(script).strip().startswith(label):
                return self.browser.switch_to.active_element
        raise AssertionError(f"Tab never reaches {label!r} in: {self.text}")

    def type(self, label, text):
        self.tab_to(label).send_keys(text)

    def press(self, label):
        self.browser.execute_script("window.left = true")
        self.tab_to(label).send_keys(Keys.ENTER)
        until(lambda: self.browser.execute_script("return !window.left && document.readyState == 'complete'"))
        assert not self.browser.find_elements(By.CSS_SELECTOR, "main img, script")
        assert not [entry for entry in self.browser.get_log("browser") if "Security Policy" in entry["message"]]


@pytest.fixture
def lab(open_lab):
    return open_lab()


@pytest.fixture
def owner(lab, browser):
    with console(lab.homes["lyon"].path) as url:
        yield Owner(browser, url)


def test_a_new_node_and_its_first_dataset(browser, tmp_path):
    cli("init", "--node", "graz", "--home", tmp_path / "graz")
    (tmp_path / "export.csv").write_text("Patient;Gewicht;Name\n007;71,500;a\n012;80,250;b\n")
    with console(tmp_path / "graz") as url:
        owner = Owner(browser, url.partition("login")[0])
        photograph(browser, "login")
        owner.type("Token", url.partition("=")[2])
        owner.press("Log in")
        pages = {"Overview": "Not running", "Plans": "No researcher", "Releases": "No value", "Audit": "node created"}
        for page, words in (pages | {"Datasets": "no data yet"}).items():
            owner.press(page)
            assert words in owner.text
            photograph(browser, f"empty-{page}")
        owner.press("Add a dataset")
        owner.type("Path", str(tmp_path / "export.csv"))
        owner.type("Which column identifies", "Patient")
        owner.type("Columns to hide", "Name")
        owner.press("Preview")
        assert "Line 2, column 'Gewicht'" in owner.text
        owner.type("Decimal mark", ",")
        owner.press("Preview")
        assert "2 rows, which researchers will get" in owner.text and "71.5" in owner.text and "007" in owner.text
        for label, text in {"Name": "weights", "Tags": "2024, adults", "Researchers": "ann", "train": " "}.items():
            owner.type(label, text)
        owner.type("A privacy budget", Keys.ENTER)
        owner.type("Epsilon", "3")
        owner.type("Delta", "1e-5")
        photograph(browser, "add")
        owner.press("Add the dataset")
        assert "weights is registered" in owner.text and "ε 0.00 of 3" in owner.text
        photograph(browser, "dataset")
    assert '"Gewicht": "float"' in cli("node", "dataset", "show", "weights", "--json", "--home", tmp_path / "graz")


class Slow(Linear):
    def loss(self, model, batch):
        time.sleep(0.01)  # </li><img src=x onerror=alert(1)>
        return super().loss(model, batch)


def test_an_owner_reviews_plans_and_stops_a_job(lab, owner):
    cohort = lab.cohort()
    cohort.submit(Logistic(target=MARKUP))
    owner.press("Refresh")
    owner.press("Review the plan")
    assert MARKUP in owner.text
    assert "can reveal single rows" in owner.text
    owner.type("Reason", "not this column")
    owner.press("Reject")
    with pytest.raises(fedmq.PolicyError, match="not this column"):
        Experiment(Logistic(target=MARKUP), cohort).run(1)
    for plan, options in ((Linear(), {}), (Slow(), {"steps": 3000})):
        running = in_background(Experiment(plan, cohort, **options).run, 1)
        lab.pending()
        owner.press("Overview")
        owner.press("Review the plan")
        photograph(owner.browser, "plan")
        owner.press("Approve")
    assert "Changes since the approved plan" in owner.text and "+class Slow(Linear):" in owner.text
    lab.cohort("bob").submit(Logistic())
    until(lambda: owner.press("Overview") or "of 3,000" in owner.text)
    assert "Connected" in owner.text
    photograph(owner.browser, "overview")
    owner.press("Cancel")
    with pytest.raises(fedmq.PolicyError, match="owner cancelled"):
        running.result(60)
    owner.press("Plans")
    photograph(owner.browser, "plans")
    owner.press("Overview")
    owner.press("Pause all work")
    assert cohort._federation.nodes()[0].paused


def test_an_owner_approves_a_study_and_ends_it_and_its_report_stands_alone(lab, owner, tmp_path):
    cohort = lab.cohort().study(tmp_path / "study", title=MARKUP, purpose="To learn.", exact_times=True)
    flow = lab.background(cohort.where("a > b").flow)
    owner.press("Overview")
    owner.press("Review the study")
    assert all(words in owner.text for words in (MARKUP, "To learn.", "any expression", "exact times"))
    photograph(owner.browser, "study")
    owner.press("Approve this study")
    assert len(flow.result(60)) == 2
    cohort.table_one(["a", "b"], by="y"), cohort.glm(formula="value ~ a + b", family="gaussian")
    owner.type("Reason", "It is done.")
    owner.press("End it now")
    pytest.raises(fedmq.PolicyError, cohort.count, "y").match("ended the study .*It is done")
    cli("study", "report", tmp_path / "study")
    owner.browser.get((tmp_path / "study" / "report.html").as_uri())
    [figure] = owner.browser.find_elements(By.TAG_NAME, "img")
    assert figure.get_property("naturalWidth") and owner.browser.find_element(By.TAG_NAME, "h1").text == MARKUP
    photograph(owner.browser, "study-report")


def test_an_owner_decides_on_releases_and_reads_the_audit_log(lab, owner):
    table(50, 7).to_csv(lab.folder / "kept.csv", index=False)
    offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", "open", "--tag", "cardiology", allow="pointers")
    offer(lab.homes["lyon"].path, lab.folder / "kept.csv", "kept", "--epsilon", 3, "--delta", 1e-5, allow="train")
    column = lab.connect()["lyon"].dataset("open")["a"]
    mean, single = column.mean(), column[0]
    single.request(MARKUP + "\u202e"), mean.request("to calibrate the scanner")
    owner.press("Releases")
    assert MARKUP + "<U+202E>" in owner.text and "Tensor.mean" in owner.text
    owner.press("Release this value")
    photograph(owner.browser, "releases")
    owner.type("Reason", "one patient")
    owner.press("Reject")
    assert mean.get().shape == ()
    with pytest.raises(fedmq.GetNotPermittedError, match="one patient"):
        single.get()
    owner.press("Datasets")
    photograph(owner.browser, "datasets")
    owner.press("Audit log")
    owner.press("Verify the chain")
    assert "is whole" in owner.text
    photograph(owner.browser, "audit")
    owner.type("Containing", "ONE PATIENT")
    owner.press("Filter")
    assert len(owner.browser.find_elements(By.CSS_SELECTOR, "tbody tr")) == 2


def test_the_report_stands_alone(browser, cohort, tmp_path):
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
