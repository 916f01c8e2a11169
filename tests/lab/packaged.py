"""A master as Salt's deb and rpm set it up: root starts it, and it changes to a user of its own."""

import atexit
import functools
import os
import pathlib
import pwd
import shutil
import subprocess
import sys
import sysconfig
import tempfile

# Only root can change to another user. Anybody else's master is not root in the first place.
USER = "nobody" if os.geteuid() == 0 else None


def give(folder, user):
    """Make *user* the owner of all that is in *folder*. With None, do nothing."""
    if user:
        account = pwd.getpwnam(user)
        for path in (folder, *folder.rglob("*")):
            os.lchown(path, account.pw_uid, account.pw_gid)


@functools.cache
def readable_python():
    """Return a copy of this Python and its packages that every user can read.

    Salt imports much of itself only after it has changed its user. The Python that runs the tests
    may be in root's home, or in a clone that is closed to others.
    """
    folder = pathlib.Path(tempfile.mkdtemp(prefix="lab-python")).resolve()
    atexit.register(shutil.rmtree, folder)
    base, venv = folder / "base", folder / "venv"
    library = pathlib.Path(sysconfig.get_path("stdlib"))
    unused = shutil.ignore_patterns("site-packages", "test", "config-*", "idlelib")
    copy = base / library.relative_to(sys.base_prefix)
    shutil.copytree(library, copy, ignore=unused, copy_function=_link)
    # conda's extension modules find their libraries by a relative path.
    for path in library.parent.glob("*.so*"):
        if path.is_file():
            _link(path, copy.parent / path.name)
    (folder / "libpython").mkdir()
    for path in library.parent.glob("libpython*.so*"):
        _link(path, folder / "libpython" / path.name)
    (base / "bin").mkdir()
    _link(sys.executable, base / "bin/python")
    subprocess.run([base / "bin/python", "-m", "venv", "--without-pip", venv], check=True)
    packages = next(venv.glob("lib/*/site-packages"))
    shutil.copytree(
        sysconfig.get_path("purelib"), packages, copy_function=_link, dirs_exist_ok=True
    )
    for parent, _, _ in os.walk(folder):
        os.chmod(parent, 0o755)
    (venv / "pyvenv.cfg").chmod(0o644)
    return venv / "bin/python"


def library_path():
    """Return the LD_LIBRARY_PATH with which another user can start that Python.

    pyenv's Python names its library by an absolute path. Only that one library is offered, because
    conda's others would take the place of those that git and curl need.
    """
    return str(readable_python().parents[2] / "libpython")


def _link(source, target):
    """A hard link is fast, but shares the mode of its source, which is not ours to change."""
    source = os.path.realpath(source)
    status = os.stat(source)
    if status.st_mode & 0o004 and status.st_dev == os.stat(os.path.dirname(target)).st_dev:
        os.link(source, target)
    else:
        shutil.copy2(source, target)
        os.chmod(target, status.st_mode | 0o044)
