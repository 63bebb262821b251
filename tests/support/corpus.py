"""Plans of many kinds, in corpus.toml. As a program, which needs only NumPy: corpus.py WITHOUT NAME..."""

import importlib
import json
import sys
import tempfile
import tomllib
from hashlib import sha256
from pathlib import Path

from fedmq.shared.plans import loading

PLANS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def outcome(name, without=""):
    """The hash of a plan's text, and what the plan that is made from that text gives. `without` is a line to drop."""
    modules = PLANS[name]["modules"]
    with tempfile.TemporaryDirectory() as folder:
        for module, text in modules.items():
            Path(folder, f"{module}.py").write_text(text.replace(without, ""), "utf-8")
        sys.path.insert(0, folder)
        try:
            importlib.invalidate_caches()
            source = importlib.import_module("study").Plan().source()
        finally:
            sys.path.remove(folder)
            for module in modules:
                sys.modules.pop(module, None)
    return {"hash": sha256(source.encode()).hexdigest(), "gives": ascii(loading.load(source, {}).model())}


if __name__ == "__main__":
    print(json.dumps({name: outcome(name, without=sys.argv[1]) for name in sys.argv[2:]}))
