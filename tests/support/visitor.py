"""The console without a browser: its real forms, filled in and sent. Much quicker than Chromium."""

import copy
import re
from contextlib import closing, contextmanager

import webtest

from fedmq.node.console import application
from fedmq.node.console.settings import Settings
from fedmq.node.governance import accounts
from fedmq.node.site import Site

PASSWORD = "correct horse battery"
_NOT_PLAIN = r"(?<![\w-])--[a-z]{2,}|`|\b(True|False)\b|\bNone\b(?!:| is| has)|\['|\{'|\('\w*',|\bnan\b|array\(|dtype"


def require_plain_words(text):
    """No flag, no command and no raw Python value."""
    found = re.search(_NOT_PLAIN, text) or re.search(r"fedmq (node [a-z]+ [a-z]+ -|doctor)", text)
    assert not found, text[max(0, found.start() - 100) : found.end() + 100]


class Page:
    def __init__(self, response):
        self.response = response.maybe_follow(expect_errors=True)
        self.status, self.html = self.response.status_int, self.response.html
        for quoted in (own := copy.copy(self.html)).select(".code, q, .foreign, code"):
            quoted.decompose()
        require_plain_words(own.main.get_text(" "))

    @property
    def text(self):
        return " ".join(self.html.main.get_text().split())

    @property
    def focus(self):
        """The name of the field that has it."""
        [focused] = self.html.select("[autofocus]")
        return focused.get("name", "the error")

    def form(self, id, nth=0):
        return [one for one in self.response.forms.values() if "form" in one.fields and one["form"].value == id][nth]

    def send(self, id, fields=(), step=None, **more):
        """A list ticks these boxes, and no others."""
        form = self.form(id)
        for name, value in (dict(fields) | more).items():
            if isinstance(value, list):
                assert set(value) <= {box._value for box in form.fields[name]}
                for box in form.fields[name]:
                    box.checked = box._value in value
            else:
                form[name] = value
        button = {"name": "step", "value": step} if step else {}
        return Page(form.submit(**button, expect_errors=True))

    def ticked(self, name):
        return [box["value"] for box in self.html.select(f"input[name={name}][checked]")]


class Visitor:
    def __init__(self, app, address="127.0.0.1"):
        self.app, self.client = app, webtest.TestApp(app, extra_environ={"REMOTE_ADDR": address})

    def get(self, url, **parameters):
        return Page(self.client.get(url, parameters or None, expect_errors=True))

    def log_in(self, name, password=PASSWORD):
        return self.get("/login").send("login", name=name, password=password)


@contextmanager
def visiting(home, *folders, **settings):
    """As the steward maria."""
    with closing(Site(home)) as site:
        if not site.users.find("maria"):
            accounts.add(site, "maria", "steward", PASSWORD)
        visitor = Visitor(application(site, Settings(folders, **settings)))
        visitor.log_in("maria")
        yield visitor
