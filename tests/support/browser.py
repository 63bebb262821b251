"""Real Chromium, and a console for it to look at."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

from support.commands import Service

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@contextmanager
def chromium(profile):
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not binary or not driver:
        pytest.skip("the browser tests need chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--window-size=1200,900", f"--user-data-dir={profile}"]
    for flag in [*flags, *_QUIET, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@contextmanager
def console(home):
    """The address that it prints."""
    with Service.fedmq(
        home.parent / "console.log", "Ctrl-C", "node", "console", "--home", home, "--port", 0
    ) as service:
        yield re.findall(r"http://\S+", service.output)[-1]


def photograph(browser, name):
    """Into the folder FEDMQ_TEST_SCREENSHOTS, if that is set."""
    if folder := os.environ.get("FEDMQ_TEST_SCREENSHOTS"):
        height = browser.execute_script("return document.body.scrollHeight")
        browser.set_window_size(1200, min(max(height + 160, 520), 2200))
        browser.save_screenshot(f"{folder}/{name}.png")
