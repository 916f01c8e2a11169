"""A sync that names one environment is judged by the pillar that its state run will get."""

import pytest

from tests.lab.states import only

FOLLOWS = {"pillarenv_from_saltenv": True}


@pytest.mark.parametrize(
    "option_on", ["master", pytest.param("minion", marks=pytest.mark.one_line(3007))]
)
def test_a_branch_is_judged_as_that_branch(lab, route, own, option_on):
    master = route.master(**(FOLLOWS if option_on == "master" else {}))
    # As with git_pillar, a compile that names no pillarenv reads only base.
    master.configure(
        file_roots={"base": [str(master.path())], "dev": [str(master.path(env="dev"))]},
        pillar_roots={"__env__": [str(master.path(env="__env__", tree="pillar"))]},
    )
    master.pillar(branch="base")
    master.write("top.sls", {"dev": {"*": ["app"]}}, tree="pillar", env="dev")
    pillar = master.write("app.sls", "a: [b", tree="pillar", env="dev")
    master.write("_modules/app.py", "def v(): return 'dev'", env="dev")
    master.write("run.sls", "{{ pillar.branch }} {{ salt['app.v']() }}: test.nop", env="dev")
    minion = own.minion(route.started(master), **(FOLLOWS if option_on == "minion" else {}))

    assert "the pillar failed to render" in minion.fail("saltutil.pending", saltenv="dev")
    error = minion.fail("saltutil.sync_all", saltenv="dev", wait=True)
    assert "the pillar failed to render" in error and "nothing was installed" in error
    assert minion.is_found_by("branch:base", "pillar")

    pillar.write_text("branch: dev")
    pending = minion.call("saltutil.pending", saltenv="dev", expect="I@branch:dev")
    assert (pending["pillar"], pending["unmet"]) == ([], [])
    synced = minion.call("saltutil.sync_all", saltenv="dev", expect="I@branch:dev")
    assert synced["modules"] == ["modules.app"]
    assert minion.call("saltutil.sync_modules", saltenv="dev", expect="I@branch:dev") == []
    assert minion.call("pillar.get", "branch") == "base" and minion.matches("I", "branch:base")
    assert only(minion.call("state.apply", "run", saltenv="dev"))["name"] == "dev dev"

    # No file changes now, so it is only this pillar that the sync can fail for.
    pillar.write_text("a: [b")
    assert "failed to render" in minion.fail("saltutil.sync_all", saltenv="dev", wait=True)
