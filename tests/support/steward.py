"""Someone who uses the console in real Chromium, by keyboard, and minds how each page reads and looks."""

import re
import sys
from pathlib import Path

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from support import until
from support.browser import as_wide_as, photograph
from support.visitor import PASSWORD, require_plain_words

AXE = Path(sys.prefix, "node_modules", "axe-core", "axe.min.js")
_NAME = "e => ((e.labels?.[0] ?? e).innerText ?? '').replace(/\\s+/g, ' ').trim()"
# What Tab can reach, and has this name. The page's own controls come before those of its header.
_FIND = f"""
const name = {_NAME}, controls = 'a[href], button, input, select, textarea, summary';
const all = ['main', 'header'].flatMap(part => [...document.querySelector(part).querySelectorAll(controls)]);
const reached = all.filter(e => e.checkVisibility() && e.tabIndex >= 0 && !e.disabled);
const exact = reached.filter(e => name(e) == arguments[0]);
return (exact.length ? exact : reached.filter(e => name(e).startsWith(arguments[0])))[arguments[1]];
"""
_OWN_WORDS = """
const page = document.querySelector('main').cloneNode(true);
page.querySelectorAll('.code, q, .foreign, code').forEach(e => e.remove());
return page.textContent;
"""
_OUT_OF_SIGHT = """
const all = [...document.querySelectorAll('header nav a, main *')].filter(e => !e.closest('thead, .foreign table'));
const beyond = all.filter(e => e.checkVisibility() && e.getBoundingClientRect().right > innerWidth + 1);
const squeezed = all.filter(e => e.matches('td, td code, th') && e.checkVisibility() && e.innerText.length > 5
                                 && e.getBoundingClientRect().width < 40);
return [...beyond, ...squeezed].map(e => e.outerHTML.slice(0, 150)).slice(0, 3);
"""
_WCAG = """
const tags = ['wcag2a', 'wcag2aa', 'wcag21a', 'wcag21aa', 'wcag22aa'];
axe.run({runOnly: tags, resultTypes: ['violations']}).then(
    found => arguments[0](found.violations.map(one => [one.id, one.nodes[0].html, one.nodes[0].failureSummary])));
"""


class Steward:
    def __init__(self, browser, downloads):
        self.browser, self._downloads = browser, downloads
        downloads.mkdir(exist_ok=True)
        browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(downloads)})

    def make_first_account(self, link, name="maria"):
        self.browser.get(link)
        self.fill({"Name": name, "Password": PASSWORD, "The same again": PASSWORD})
        self.enter("The same again")
        return self

    def log_in(self, name, password=PASSWORD):
        self.fill({"Name": name, "Password": password})
        self.enter("Password")

    @property
    def text(self):
        return self.browser.find_element(By.TAG_NAME, "main").text

    @property
    def focus(self):
        """The name of what has it."""
        until(lambda: self.browser.execute_script("return document.activeElement != document.body"))
        return self.browser.execute_script(f"return ({_NAME})(document.activeElement)")

    def sees(self, *words):
        text = self.text
        assert [one for one in words if one not in text] == [], text
        return True

    def all(self, selector):
        return [element.text for element in self.browser.find_elements(By.CSS_SELECTOR, selector)]

    def control(self, label, nth=0):
        found = self.browser.execute_script(_FIND, label, nth)
        assert found, f"There is no {label!r} in: {self.text}"
        return found

    def value(self, label):
        return self.control(label).get_property("value")

    def fill(self, fields):
        """A box or a switch takes True or False, and a list the start of a choice."""
        for label, text in fields.items():
            field = self.control(label)
            if isinstance(text, bool):
                if field.is_selected() != text:
                    field.send_keys(Keys.SPACE)
            elif field.tag_name == "select":
                field.send_keys(text)
            else:
                field.clear()
                is_date = field.get_attribute("type") == "date"
                field.send_keys(re.sub(r"(\d{4})-(\d\d)-(\d\d)", r"\2\3\1", text) if is_date else text)

    def open(self, summary):
        self.control(summary).send_keys(Keys.ENTER)

    def enter(self, label, nth=0):
        """Press Enter on a link, on a button or in a field, which leads to another page."""
        self.browser.execute_script("window.left = true")
        self.control(label, nth).send_keys(Keys.ENTER)
        until(lambda: self.browser.execute_script("return !window.left && document.readyState == 'complete'"))
        assert not self.browser.find_elements(By.CSS_SELECTOR, "main img, script")
        assert not [entry for entry in self.browser.get_log("browser") if "Security Policy" in entry["message"]]
        require_plain_words(self.browser.execute_script(_OWN_WORDS))

    def go(self, *labels):
        for label in labels:
            self.enter(label)

    def download(self, label):
        before = set(self._downloads.iterdir())
        self.control(label).send_keys(Keys.ENTER)

        def arrived():
            new = set(self._downloads.iterdir()) - before
            return len(new) == 1 and not any(one.suffix == ".crdownload" or one.name[0] == "." for one in new) and new

        return until(arrived).pop()

    def tab_order(self):
        names = []
        while not names or names[-1] is not None:
            ActionChains(self.browser).send_keys(Keys.TAB).perform()
            script = f"const e = document.activeElement; return e == document.body ? null : ({_NAME})(e)"
            names.append(self.browser.execute_script(script))
        return names[:-1]

    def inspect(self, name):
        """The page fits a phone, and passes axe-core's checks there and on a desktop."""
        if AXE.exists():
            self.browser.execute_script(AXE.read_text())
        for width in (390, 1200):
            with as_wide_as(self.browser, width):
                photograph(self.browser, f"{name}-{width}")
                assert self.browser.execute_script(_OUT_OF_SIGHT) == [], (name, width)
                assert not AXE.exists() or self.browser.execute_async_script(_WCAG) == [], (name, width)
