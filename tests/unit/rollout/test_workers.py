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


@pytest.mark.parametrize("path", ["_tops/nodes.py", "_utils/kit.py"])
def test_a_change_to_what_master_tops_uses_fails_until_a_restart(tmp_path, path):
    site = Site(tmp_path)
    site.opts["master_tops"] = {"inventory": {}}
    site.pillar("")
    site.restart()
    served = {
        "_tops/nodes.py": "import kit\n__virtualname__ = 'inventory'\ndef top(**kwargs): return {}",
        "_tops/unused.py": "def top(**kwargs): return {}",
        "_utils/kit.py": "V = 1",
    }
    for each, text in served.items():
        site.serve(each, text)
    # The workers have looked for it as they started, and never look again.
    with pytest.raises(SaltRunnerError, match=r"^master_tops uses _tops/nodes\.py, .*Restart"):
        site.sync()
    site.restart()
    site.serve("_tops/unused.py", "def top(**kwargs): return {'base': []}")
    assert site.sync().master["synced"] == ["tops.unused"]

    site.serve(path, f"{served[path]}\nV = 2")
    for _ in range(2):
        with pytest.raises(SaltRunnerError, match=f"^master_tops uses {path}, .*Restart"):
            site.sync()
    site.restart()
    site.sync()
