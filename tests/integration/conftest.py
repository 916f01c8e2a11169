import pytest

from tests.lab import Lab, until
from tests.lab.routes import Route
from tests.lab.wine import Wine


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "lab" in item.funcargs:
        for daemon in item.funcargs["lab"].daemons:
            if daemon.process is not None:
                report.sections.append((f"log of {daemon.id}", daemon.log()[-6000:]))
    return report


@pytest.fixture(scope="session")
def lab(request):
    home = request.config.getoption("--wine")
    lean = not request.config.getoption("--full-salt")
    with Lab(lean=lean, wine=Wine(home) if home else None) as lab:
        yield lab


@pytest.fixture(scope="session")
def route(request, lab):
    return Route(request.config.getoption("--route"), lab)


@pytest.fixture(scope="session")
def shared_master(route):
    return route.started(route.master())


@pytest.fixture(scope="session")
def shared_minion(lab, shared_master):
    return lab.minion(shared_master).start().deliver()


def served(master):
    return {path: path.read_bytes() for path in master.root.glob("*-tree/**/*") if path.is_file()}


@pytest.fixture
def master(shared_master):
    """The shared master. Its trees are put back after each test."""
    before = served(shared_master)
    yield shared_master
    shared_master.relay.open_gates()
    after = served(shared_master)
    for path in after.keys() - before.keys():
        path.unlink()
    for path, content in before.items():
        if after.get(path) != content:
            path.write_bytes(content)
    shared_master.clear_list_cache()


@pytest.fixture
def minion(request, shared_minion, master, route):
    """The shared minion. A test that changes its code or grains cleans up with ``resync``."""
    yield shared_minion
    held = master.relay.open_gates()
    # The waiting call of ``resync`` takes its turn after the test's refreshes anyway.
    covered = "resync" in request.fixturenames and not held
    if route.name != "stock" and not covered:
        until(lambda: shared_minion.waiting() == 0, "the test's refreshes to end")


@pytest.fixture
def resync(shared_minion):
    """Ask for this before ``minion``, so that it runs after the trees are put back."""
    yield
    (shared_minion.conf / "grains").unlink(missing_ok=True)
    shared_minion.call("saltutil.sync_all", wait=True)


@pytest.fixture
def own(lab, route, shared_master, shared_minion):
    """Makes daemons for one test, and ends them after it."""

    class Own:
        def master(self, **config):
            return route.started(route.master(**config))

        def minion(self, *masters, **config):
            return lab.minion(*masters, **config).start().deliver()

    first = len(lab.daemons)
    yield Own()
    for daemon in lab.daemons[first:]:
        daemon.kill()


@pytest.fixture
def doomed(resync, master, minion):
    """A synced module that the master has dropped, so that the next good sync deletes it."""
    master.deploy("_modules/doomed.py", "")
    minion.call("saltutil.sync_modules")
    master.path("_modules/doomed.py").unlink()
    master.clear_list_cache()
    return minion.extmods / "modules" / "doomed.py"


@pytest.fixture(scope="module")
def unusual(lab, route):
    """A minion of a master with a pillar cache, dynamic environments and ignored files."""
    master = route.master(pillar_cache=True, file_ignore_glob=["*/_modules/test_*.py"])
    master.configure(
        file_roots={"base": [str(master.path())], "__env__": [str(master.path(env="__env__"))]},
        pillar_roots={env: [str(master.path(env=env, tree="pillar"))] for env in ("base", "dev")},
    )
    master.write("top.sls", {"dev": {"*": ["app"]}}, tree="pillar", env="dev")
    master.write("app.sls", {"where": "dev"}, tree="pillar", env="dev")
    minion = lab.minion(route.started(master), pillarenv="base").start().deliver()
    yield minion
    minion.kill()
    master.kill()
