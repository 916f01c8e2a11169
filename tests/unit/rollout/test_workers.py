"""Which changed files need a restart of the master. It leans on each Salt line's loaders."""

import pytest
from salt.exceptions import SaltRunnerError

from tests.lab import SALT_LINE
from tests.unit.rollout.test_master import Site, tree


def test_a_changed_helper_fails_until_a_restart_but_only_if_pillar_imports_it(tmp_path):
    site = Site(tmp_path)
    # From 3007 on, Salt cannot load a package that imports its own parts.
    used = ["_modules/pack/part.py", "_utils/deep.py"] if SALT_LINE < 3007 else ["_utils/deep.py"]
    unused = ["_utils/for_minions.py", "_utils/through_salt.py"]

    def serve(paths, version):
        for path in paths:
            site.serve(path, f"V = {version}\ndef v(): return V")

    serve(used + unused, 1)
    site.serve("_utils/kit.py", "from deep import V")
    site.serve("_modules/pack/__init__.py", "from . import part\ndef v(): return part.V")
    # The loader runs this file while it looks for the one that is called "lookup".
    site.serve("_modules/a.py", "import for_minions\nV = for_minions.v()")
    lookup = """
        import kit
        def __virtual__(): return "lookup"
        def v(): return kit.V + __utils__["through_salt.v"]()
    """
    site.serve("_modules/b.py", lookup)
    site.pillar("key: {{ salt['lookup.v']() + salt['pack.v']() }}")
    site.restart()
    site.sync()
    serve(unused, 2)
    assert site.sync().warnings == []

    serve(used, 2)
    before = tree(site.extmods)
    cause = f"^pillar uses {', '.join(used)}, which .*[Rr]estart the master"
    with pytest.raises(SaltRunnerError, match=cause):
        site.sync(test=True)
    assert tree(site.extmods) == before
    site.restart()
    site.stock_sync()
    with pytest.raises(SaltRunnerError, match=cause):
        site.sync()
    site.restart()
    site.sync()

    # Without its note, the rollout goes on failing.
    serve(used, 3)
    for _ in range(2):
        with pytest.raises(SaltRunnerError, match=cause):
            site.sync()
        next(tmp_path.rglob("saltutil-wait-workers.json")).write_text("{")
