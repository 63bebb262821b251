import pytest

from support.browser import chromium, console
from support.steward import Steward


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def lab(open_lab):
    return open_lab()


@pytest.fixture
def exports(tmp_path):
    (tmp_path / "exports").mkdir()
    return tmp_path / "exports"


@pytest.fixture
def steward(lab, browser, exports, tmp_path):
    """Logged in as maria, to a console that runs in a process of its own."""
    with console(lab.homes["lyon"].path, "--folder", exports) as link:
        yield Steward(browser, tmp_path / "downloads").make_first_account(link)
