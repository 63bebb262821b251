"""The contract of every algorithm: one node, many in the clear and many in a secure sum give the pooled result."""

from contextlib import ExitStack

import pytest

from fedmq import Policy, simulation
from support.clinics import POOLED, SITES

WAYS = {"one node": ("whole", None), "clear": ("dealt", False), "secure": ("dealt", True)}


@pytest.fixture(scope="module")
def federation(forks, tmp_path_factory):
    nodes = {name: {"dealt": frame.assign(site=name)} for name, frame in SITES.items()} | {"pool": {"whole": POOLED}}
    members = simulation.enrol(tmp_path_factory.mktemp("methods"), nodes, Policy(), "patient")
    with simulation.in_memory(ExitStack(), *members, forks, 0) as opened:
        yield opened


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def cohort(federation, way):
    return federation.search(WAYS[way][0])


@pytest.fixture
def secure(way):
    return WAYS[way][1]
