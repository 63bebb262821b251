"""Real Chromium, and a console for it to look at."""

import base64
import os
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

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
    options.accept_insecure_certs = True  # those that the tests make
    flags = ["--hide-scrollbars", "--lang=en-US", "--host-resolver-rules=MAP fedmq.test 127.0.0.1", "--no-proxy-server"]
    flags += ["--headless", "--disable-gpu", "--disable-quic", "--window-size=1200,900", f"--user-data-dir={profile}"]
    for flag in [*flags, *_QUIET, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@contextmanager
def console(home, *options, **environment):
    """The address that it prints."""
    command = [sys.executable, "-m", "fedmq", "node", "console", "--home", home, "--port", 0, *options]
    with Service(home.parent / "console.log", "Ctrl-C", *command, env=os.environ | environment) as service:
        yield re.findall(r"Open (\S+)", service.output)[-1]


def photograph(browser, name):
    """Into the folder FEDMQ_TEST_SCREENSHOTS, if that is set."""
    if folder := os.environ.get("FEDMQ_TEST_SCREENSHOTS"):
        width, height = browser.execute_script("return [innerWidth, document.documentElement.scrollHeight]")
        whole = {"x": 0, "y": 0, "width": width, "height": min(height, 2400), "scale": 1}
        picture = browser.execute_cdp_cmd("Page.captureScreenshot", {"clip": whole, "captureBeyondViewport": True})
        Path(folder, f"{name}.png").write_bytes(base64.b64decode(picture["data"]))


@contextmanager
def as_wide_as(browser, width):
    size = {"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    try:
        yield
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
