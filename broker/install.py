"""Finding RabbitMQ on this machine, or installing conda-forge's build into the user's cache."""

import asyncio
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from fedmq.shared import files
from fedmq.shared.errors import BrokerError

_SPEC = "rabbitmq-server >=4.2,<4.3"
_ADVICE = (
    "Install RabbitMQ 3.10 or later (`apt install rabbitmq-server`, `brew install rabbitmq`, or "
    "`conda install -c conda-forge rabbitmq-server`), or point FEDMQ_RABBITMQ at its rabbitmq-server script. "
    'A simulation can also do without: use `--broker memory`, or broker="memory" in Python.'
)


@dataclass(frozen=True)
class Installation:
    scripts: Path  # holds the real rabbitmq-server and rabbitmqctl
    erlang: Path  # holds erl and epmd


def find_or_install() -> Installation:
    if chosen := os.environ.get("FEDMQ_RABBITMQ"):
        if found := _around(Path(chosen)):
            return found
        raise BrokerError(f"FEDMQ_RABBITMQ is {chosen}, which is no rabbitmq-server with an Erlang. {_ADVICE}")
    for script in filter(None, (shutil.which("rabbitmq-server"), "/usr/sbin/rabbitmq-server")):
        if found := _around(Path(script)):
            return found
    return cached()


def _around(script: Path) -> Installation | None:
    """The installation that `script` belongs to.

    What packages put on the PATH is often a wrapper that switches to a system account and its folders, so the real
    scripts are looked for first where Debian, Fedora and conda-forge keep them.
    """
    if not script.is_file():
        return None
    prefixes = [script.parent.parent, *script.resolve().parents[1:4]]
    library = prefixes[0] / "lib" / "rabbitmq"
    folders = [script.resolve().parent, library / "sbin", library / "bin"]
    scripts = next((folder for folder in folders if (folder / "rabbitmq-env").exists()), None)
    search_path = [*(str(prefix / "bin") for prefix in prefixes), os.environ.get("PATH", "")]
    erl = shutil.which("erl", path=os.pathsep.join(search_path))
    return Installation(scripts.resolve(), Path(erl).parent) if scripts and erl else None


def cached() -> Installation:
    """The RabbitMQ in the user's cache, which is fetched from conda-forge the first time."""
    cache = Path(os.environ.get("FEDMQ_CACHE") or platformdirs.user_cache_dir("fedmq"))
    prefix = cache / "rabbitmq"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with files.locked(cache / "rabbitmq.lock"):
            if not (prefix / "complete").exists():
                print(
                    f"RabbitMQ is not installed. Fetching conda-forge's build (about 125 MB) into {prefix}, once.",
                    file=sys.stderr,
                )
                shutil.rmtree(prefix, ignore_errors=True)
                # On its own thread, because a notebook's thread already runs an event loop.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(asyncio.run, _install(prefix, cache / "downloads")).result()
                shutil.rmtree(cache / "downloads", ignore_errors=True)
                (prefix / "complete").touch()
    except Exception as error:  # rattler's errors share no base class.
        raise BrokerError(f"RabbitMQ is not installed, and fetching it failed: {error}\n{_ADVICE}") from error
    return Installation(prefix / "lib" / "rabbitmq" / "sbin", prefix / "bin")


async def _install(prefix: Path, downloads: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=downloads / "index", show_progress=True)
    records = await rattler.solve(
        ["conda-forge"], [_SPEC], gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=True)
