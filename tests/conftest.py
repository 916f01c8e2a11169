import hypothesis
import pytest
import salt._logging

from tests.lab import SALT_LINE, lean, wine
from tests.lab.routes import PIP_ROUTES, ROUTES

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


# Salt keeps its early log records, and would print them at exit to a stream that pytest has closed.
salt._logging.shutdown_temp_handler()


def pytest_addoption(parser):
    parser.addoption(
        "--full-salt", action="store_true", help="spare Salt none of the work that lean.py does"
    )
    parser.addoption(
        "--route", choices=ROUTES, default="file_roots", help="how the override is installed"
    )
    parser.addoption(
        "--share", action="store_true", help="leave each one_line test to the line that it names"
    )
    parser.addoption(
        "--wine", metavar="FOLDER", help="build a Windows minion there, and test that instead"
    )


def pytest_configure(config):
    if not config.getoption("--full-salt"):
        lean.spare_needless_work()
    if config.getoption("--wine") and wine.missing():
        raise pytest.UsageError("\n  ".join(["A Windows minion needs:", *wine.missing()]))


def runs_elsewhere(item):
    marker = item.get_closest_marker("one_line")
    # tox's "full" environment runs the main tests on 3008, and one line is enough for some.
    if item.get_closest_marker("main") and (SALT_LINE == 3008 or marker):
        return True
    return marker is not None and marker.args != (SALT_LINE,)


def pytest_collection_modifyitems(config, items):
    def leave_out(unwanted):
        config.hook.pytest_deselected(items=list(filter(unwanted, items)))
        items[:] = [item for item in items if not unwanted(item)]

    if config.getoption("--share"):
        leave_out(runs_elsewhere)
    if not config.getoption("--wine"):
        leave_out(lambda item: item.get_closest_marker("windows"))
    if config.getoption("--route") in (*PIP_ROUTES, "gitfs"):
        for item in items:
            if item.get_closest_marker("file_roots"):
                item.add_marker(pytest.mark.skip(reason="edits the override in file_roots"))
