"""Note each line of saltutil-wait that a process runs, for the ``coverage`` environment.

Python imports this file as it starts, if its folder is on PYTHONPATH. coverage.py's own tracer
saves at exit, but the tests kill their daemons, and jobs end with ``os._exit``. So each line is
written as it first runs. Run as a script, this file reports what was written.
"""

import functools
import os
import pathlib
import sys

REPO = pathlib.Path(__file__).parent.parent.parent
FOLDERS = ("_fileserver", "_modules", "_runners", "_states", "saltutil_wait")
SOURCES = {}
for folder in FOLDERS:
    SOURCES.update({path.name: path for path in REPO.glob(f"{folder}/*.py")})


@functools.cache
def original(filename):
    """Minions run copies, and those of other releases have the same names."""
    source = SOURCES.get(os.path.basename(filename))
    try:
        if source and source.read_bytes() == pathlib.Path(filename).read_bytes():
            return source
    except OSError:  # It is no file, or a sync has just removed it.
        return None
    return None


def note(code, line):
    if source := original(code.co_filename):
        os.write(LINES, f"{source}\t{line}\n".encode())
    return sys.monitoring.DISABLE


def report():
    import coverage

    lines = {str(path): set() for path in SOURCES.values()}
    for entry in pathlib.Path(os.environ["LAB_LINES"]).read_text().splitlines():
        path, line = entry.split("\t")
        lines[path].add(int(line))
    measured = coverage.Coverage(data_file=None)
    measured.get_data().add_lines(lines)
    measured.report(show_missing=True, skip_covered=True)


if __name__ == "__main__":
    report()
elif hasattr(sys, "monitoring") and os.access(os.environ.get("LAB_LINES", ""), os.W_OK):
    # Opened once, because the installer goes on as another user.
    LINES = os.open(os.environ["LAB_LINES"], os.O_WRONLY | os.O_APPEND)
    tool = sys.monitoring.COVERAGE_ID
    sys.monitoring.use_tool_id(tool, "lab")
    sys.monitoring.register_callback(tool, sys.monitoring.events.LINE, note)
    sys.monitoring.set_events(tool, sys.monitoring.events.LINE)
