"""Real Salt daemons on loopback, for the tests, the benchmark and the soak."""

from .daemons import REPO, SALT_LINE, SALT_RELEASE, Lab, own_files, until, written

__all__ = ["REPO", "SALT_LINE", "SALT_RELEASE", "Lab", "own_files", "until", "written"]
