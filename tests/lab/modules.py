"""Write modules for a master to serve, and see what a minion has of them."""

import os
import textwrap

WAY_OUT = "To install it regardless, use wait=False"


def says(word):
    return f"def says(): return {word!r}"


def gated(folder, code):
    """Return a module that, when it is on trial, writes its pid and stops until it is let go."""
    gate = f"""
        import os, pathlib, time
        if "trial" in __name__:
            pathlib.Path({str(folder / "reached")!r}).write_text(str(os.getpid()))
            while not os.path.exists({str(folder / "go")!r}):
                time.sleep(0.02)
        """
    return textwrap.dedent(gate) + code


def rewrite(path, text):
    """Change a file as ``cp -p`` does."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def modules(minion):
    return {path.name for path in (minion.extmods / "modules").glob("*.py")}


def workspaces(minion):
    return list(minion.extmods.glob(".*"))
