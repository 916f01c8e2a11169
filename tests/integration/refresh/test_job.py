"""The rest of the calling job sees the refresh."""

import pytest

from tests.lab import SALT_LINE, SALT_RELEASE
from tests.lab.manual import example
from tests.lab.states import by_id, edit, only, returned, run

NEW_STYLE = {"module.run": [{"saltutil.refresh_pillar": [{"wait": True}]}]}
OLD_STYLE = {"module.run": [{"name": "saltutil.refresh_pillar"}, {"wait": True}]}
FROM_OVERRIDE = "def ext_pillar(minion_id, pillar, *args): return {'derived': pillar.get('token')}"


@pytest.mark.parametrize(
    "refresh",
    [NEW_STYLE, pytest.param(OLD_STYLE, marks=pytest.mark.one_line(3007))],
    ids=["new-style", "old-style"],
)
def test_every_reader_in_a_state_run(master, minion, tmp_path, refresh):
    master.pillar(release="one", dropped="yes", nested={"a": "b"})
    master.deploy("release.j2", "{{ pillar.release }} {{ salt['pillar.get']('release') }}")
    is_two = [{"fun": "match.pillar", "tgt": "release:two"}]
    template = [{"name": str(tmp_path / "template")}, {"source": "salt://release.j2"}]
    slot = "__slot__:salt:probe.pillar(release)"
    states = {
        "shown before": run("probe.shown", "nested"),
        "edit": edit(master.path("app.sls", tree="pillar"), "{release: two, nested: {a: b}}"),
        "refresh": refresh,
        "shown": run("probe.shown", "nested"),
        "function": run("probe.seen", "release"),
        "dropped": run("probe.seen", "dropped"),
        "masked": run("pillar.get", "release"),
        "contents": {
            "file.managed": [{"name": str(tmp_path / "c")}, {"contents_pillar": "release"}]
        },
        "template": {"file.managed": [*template, {"template": "jinja"}]},
        "slot": edit(tmp_path / "slot", slot),
        "onlyif": {"test.succeed_with_changes": [{"onlyif": is_two}]},
        "unless": {"test.fail_without_changes": [{"unless": is_two}]},
    }
    master.deploy("run.sls", states)
    result = by_id(minion.call("state.apply", "run"))
    assert returned(result["function"]) == dict(pillar="two", opts="two", raw="two", grain=None)
    assert set(returned(result["dropped"]).values()) == {None}
    assert (returned(result["masked"]) != "two") == ((3008, 0) <= SALT_RELEASE <= (3008, 6))
    assert returned(result["shown"]) == returned(result["shown before"])
    written = {path.name: path.read_text().strip() for path in tmp_path.iterdir()}
    assert written == {"c": "two", "template": "two two", "slot": "two"}
    assert result["onlyif"]["changes"]


@pytest.mark.main
def test_synced_code_and_grains_in_the_same_run(resync, master, minion):
    master.deploy("_modules/tool.py", "import helper\ndef says(): return 'v1', helper.WORD")
    master.deploy("_utils/helper.py", "WORD = 'h1'")
    state = "def ok(name): return dict(name=name, result=True, changes={}, comment='ran')"
    master.deploy(
        "run.sls",
        {
            "before": run("tool.says"),
            "module": edit(
                master.path("_modules/tool.py"),
                "import helper\ndef says(): return 'v2', helper.WORD",
            ),
            "helper": edit(master.path("_utils/helper.py"), "WORD = 'h2'"),
            "state": edit(master.path("_states/fresh.py"), state),
            "grain": edit(master.path("_grains/rack.py"), "def rack(): return {'rack': 'r7'}"),
            # The master listed its files as this run began, before the last two were written.
            "list": {"file.absent": [{"name": str(master.root / "cache/file_lists/roots/base.p")}]},
            "sync": {"saltutil.sync_all": [{"wait": True}]},
            "after": run("tool.says"),
            "new state": {"fresh.ok": []},
            "new grain": run("probe.seen", "rack"),
        },
    )
    minion.call("saltutil.sync_all", wait=True)
    result = by_id(minion.call("state.apply", "run"))
    assert (returned(result["before"]), returned(result["after"])) == (["v1", "h1"], ["v2", "h2"])
    assert result["new state"]["comment"] == "ran"
    assert returned(result["new grain"])["grain"] == "r7"


@pytest.mark.one_line(3007)
def test_a_name_that_was_removed_from_a_module_is_gone(resync, master, minion):
    master.deploy("_modules/tool.py", "def __virtual__(): return False\ndef says(): return 1")
    minion.call("saltutil.sync_modules", wait=True)
    master.write("_modules/tool.py", "def says(): return 2")
    master.deploy(
        "run.sls",
        """
        {% set tried = 'tool.says' in salt %}
        sync: {saltutil.sync_modules: [{wait: True}]}
        use: {module.run: [{tool.says: []}]}
        """,
    )
    assert returned(by_id(minion.call("state.apply", "run"))["use"]) == 2


def test_the_run_keeps_its_environments_and_override(master, minion):
    master.pillar(where="base")
    master.write("top.sls", {"prod": {"*": ["app"]}}, tree="pillar", env="prod")
    master.write("app.sls", {"where": "prod-1"}, tree="pillar", env="prod")
    states = {
        "edit": edit(master.path("app.sls", "prod", "pillar"), "where: prod-2\nmine: master"),
        "refresh": NEW_STYLE,
        "where": run("probe.pillar", "where"),
        "mine": run("probe.pillar", "mine"),
        "saltenv": run("config.option", "saltenv"),
    }
    master.deploy("run.sls", states, env="prod")
    before = master.compiles()
    kwargs = {"saltenv": "prod", "pillarenv": "prod", "pillar": {"mine": "cli"}}
    result = by_id(minion.call("state.apply", "run", **kwargs))
    assert [returned(result[key]) for key in ("where", "mine", "saltenv")] == [
        "prod-2",
        "cli",
        "prod",
    ]
    assert master.compiles() - before == 4  # the run's first; without, with override; daemon's
    assert minion.call("probe.pillar", "mine") != "cli"


@pytest.mark.main(wine=True)
@pytest.mark.one_line(3006)
def test_a_custom_function(resync, master, minion):
    master.deploy("_modules/tool.py", "def says(): return 'synced'")
    master.deploy("_grains/rack.py", "def rack(): return {'key': 'grain'}")
    master.pillar(key="new")
    assert minion.call("probe.around", "sync_all", "key", then="tool.says") == {
        **dict.fromkeys(("pillar", "opts", "raw"), "new"),
        "grain": "grain",
        "held": "works",
        "then": "synced",
    }


def test_a_compound_job(master, minion):
    master.pillar(key="compound")
    wait = [{"wait": True, "__kwarg__": True}]
    result = minion.call(
        ["match.pillar", "saltutil.refresh_pillar", "probe.seen"], ["a:b"], wait, ["key"]
    )
    assert result["probe.seen"] == dict(
        pillar="compound", opts="compound", raw="compound", grain=None
    )


@pytest.mark.main
@pytest.mark.one_line(3008)
def test_the_manuals_first_example_through_salt_call(master, minion, tmp_path):
    master.pillar(release="one")
    paths = {
        "/srv/pillar/app.sls": master.path("app.sls", tree="pillar"),
        "/etc/app-release": tmp_path / "release",
    }
    master.deploy("run.sls", example("edit-refresh-use", paths))
    minion.salt_call("state.apply", "run").value()
    assert (tmp_path / "release").read_text() == "two\n"
    assert minion.call("probe.pillar", "release") == "two"


@pytest.mark.one_line(3006)
def test_the_readmes_three_calls(resync, master, minion):
    master.pillar(release="two")
    (minion.conf / "grains").write_text("role: web")
    master.write("_modules/both.py", "def v(): return [__pillar__['release'], __grains__['role']]")
    master.deploy("run.sls", example("three-calls") + "use: {module.run: [both.v: []]}")
    assert returned(by_id(minion.call("state.apply", "run"))["use"]) == ["two", "web"]
    assert minion.call("both.v") == ["two", "web"]


@pytest.mark.one_line(3006)
def test_the_manuals_way_around_rendered_jinja(master, minion, tmp_path):
    master.pillar(release="one")
    paths = {"/srv/pillar/app.sls": master.path("app.sls", tree="pillar")}
    master.deploy("run.sls", example("second-render", paths))
    master.deploy("deploy.sls", {"use": edit(tmp_path / "out", "{{ pillar.release }}")})
    minion.call("state.apply", "run")
    assert (tmp_path / "out").read_text() == "two\n"


def test_a_call_from_jinja_or_a_slot(master, minion, tmp_path):
    master.pillar(release="one")
    master.deploy("source.txt", "found")
    pillar = master.path("app.sls", tree="pillar")
    master.deploy(
        "run.sls",
        f"""
        {{% do salt['file.write']('{pillar}', 'release: two') %}}
        {{% do salt['saltutil.refresh_pillar'](wait=True) %}}
        {tmp_path}/{{{{ salt['probe.pillar']('release') }}}}:
          file.managed:
            - source: salt://source.txt
            - makedirs: __slot__:salt:saltutil.refresh_modules(wait=True)
        """,
    )
    minion.call("state.apply", "run")
    assert (tmp_path / "two").read_text() == "found"


@pytest.mark.one_line(3006)
def test_masterless_salt_call(route, own, tmp_path):
    tree = route.master()  # never started: it only lends its folders
    minion = route.local_minion(tree, fileserver_list_cache_time=0)
    # 3008 cannot copy options that hold a defaultdict.
    first = "dict(release='one', dropped=collections.defaultdict(list))"
    tree.write("app.sls", f"#!py\nimport collections\ndef run(): return {first}", tree="pillar")
    states = {
        "edit": edit(tree.path("app.sls", tree="pillar"), "release: two"),
        "refresh": {"module.run": [{"saltutil.sync_all": [{"wait": True}, {"timeout": 0}]}]},
        "items": run("pillar.ls"),
        "use": {"file.managed": [{"name": str(tmp_path / "out")}, {"contents_pillar": "release"}]},
    }
    tree.write("run.sls", states)
    minion.salt_call("saltutil.sync_all").value()
    result = by_id(minion.salt_call("state.apply", "run").value())
    assert returned(result["items"]) == ["release"]
    assert (tmp_path / "out").read_text() == "two\n"


@pytest.mark.one_line(3007)
def test_a_grain_that_needs_the_main_thread_or_hangs(resync, master, minion, tmp_path):
    hang = tmp_path / "hang"
    grain = f"""
        import os, signal, time
        def rack():
            while os.path.exists({str(hang)!r}) and os.getpid() != {minion.daemon().pid}:
                time.sleep(0.05)
            signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))
            return {{"rack": "r7"}}
        """
    master.deploy("_grains/rack.py", grain)
    assert minion.call("probe.around", "sync_grains", "rack")["grain"] == "r7"
    timeout = minion.ample_timeout()
    wait = [{"wait": True, "timeout": timeout, "__kwarg__": True}]
    result = minion.begin(["file.touch", "saltutil.refresh_grains"], [str(hang)], wait).result()
    hang.unlink()
    error = result.value["saltutil.refresh_grains"]
    assert f"timed out after {timeout} s waiting for this job's grains" in error


@pytest.mark.one_line(3008)
def test_a_call_in_onlyif_keeps_the_states_dry_run_and_provider(resync, master, minion, tmp_path):
    master.deploy("_modules/other.py", "def echo(text): return 'provided'")
    says = "dict(name=name, result=True, changes={}, comment=__salt__['test.echo']('own'))"
    master.deploy("_states/custom.py", f"def says(name, **kwargs): return {says}")
    minion.call("saltutil.sync_all", wait=True)
    onlyif = {"onlyif": [{"fun": "saltutil.refresh_modules", "wait": True}]}
    states = {
        "first": {"test.succeed_with_changes": [{"prereq": ["file"]}]},
        "file": {"file.managed": [{"name": str(tmp_path / "out")}, {"contents": "x"}, onlyif]},
        "echo": {"custom.says": [{"provider": [{"test": "other"}]}, onlyif]},
    }
    master.deploy("run.sls", states)
    result = by_id(minion.call("state.apply", "run"))
    assert result["first"]["changes"] and result["file"]["changes"]
    assert result["echo"]["comment"] == "provided"


@pytest.mark.skipif(SALT_LINE < 3007, reason="stock 3006 cannot pickle a spawned parallel state")
@pytest.mark.one_line(3008)
def test_a_spawned_parallel_state_after_the_refresh(master, minion):
    master.pillar(value="old")
    read = [{"probe.pillar": ["value"]}, {"parallel": True}, {"require": ["refresh"]}]
    states = {
        "edit": edit(master.path("app.sls", tree="pillar"), "value: new"),
        "refresh": NEW_STYLE,
        "read": {"module.run": read},
    }
    master.deploy("run.sls", states)
    result = minion.command("salt_call", "state.apply", "run", LAB_SPAWN="1").value()
    assert returned(by_id(result)["read"]) == "new"


@pytest.mark.one_line(3006)
def test_a_removed_function_is_gone_although_its_name_is_still_used(resync, master, minion):
    rest = "import os\nHOME = os.environ.get('HOME')\ndef kept(): return 1\n"
    rest += "def _bare(function): return lambda: function()\n"
    removed = "def get(): return 1\n@_bare\ndef decorated(): return 1"
    master.deploy("_modules/tool.py", rest + removed)
    minion.call("saltutil.sync_modules", wait=True)
    states = {
        "before": run("tool.get"),
        "push": edit(master.path("_modules/tool.py"), rest),
        "sync": {"saltutil.sync_modules": [{"wait": True}]},
        "after": run("tool.get"),
        "decorated": run("tool.decorated"),
    }
    master.deploy("run.sls", states)
    result = by_id(minion.begin("state.apply", "run").result().value)
    assert [name for name, state in result.items() if not state["result"]] == ["after", "decorated"]


@pytest.mark.one_line(3006)
def test_an_orchestration_refreshes_its_own_job(own):
    master = own.master()
    master.pillar(saltutil={"wait": True}, value="old")
    states = {
        "edit": edit(master.path("app.sls", tree="pillar"), "value: new"),
        "refresh": run("saltutil.refresh_pillar"),
        "read": run("probe.pillar", "value"),
    }
    master.deploy("orchestrate.sls", states)
    master.command("salt_run", "saltutil.sync_modules").value()
    result = master.command("salt_run", "state.orchestrate", "orchestrate").value()
    (states,) = result["data"].values()
    assert returned(by_id(states)["read"]) == "new"


def test_later_jinja_in_the_same_file_sees_the_refresh(resync, master, minion):
    master.pillar(key="old", dropped="yes")
    master.deploy(
        "run.sls",
        f"""
        {{% set before = pillar['key'] %}}
        {{% do salt['file.write']('{master.path("app.sls", tree="pillar")}', 'key: new') %}}
        {{% do salt['file.write']('{minion.conf / "grains"}', 'key: grain') %}}
        {{% do salt['saltutil.refresh_pillar'](wait=True) %}}
        {{{{ [before, pillar['key'], grains['key'], 'dropped' in pillar] | join('-') }}}}:
          test.nop: []
        """,
    )
    assert only(minion.call("state.apply", "run"))["name"] == "old-new-grain-False"


@pytest.mark.one_line(3008)
def test_both_compile_at_once_and_the_master_targets_by_the_daemons(master, minion):
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": []}})
    start, *gates = (master.relay.hold() for _ in range(3))
    start.open()
    before, job = master.compiles(), minion.begin("state.apply", "run")
    for gate in gates:
        gate.reached()
    master.relay.open_gates()
    job.value()
    assert master.compiles() - before == 3

    # This run's pillar is not the daemon's, which only the compiled result shows.
    master.write("app.sls", "asker: {{ 'job' if opts.saltenv else 'daemon' }}", tree="pillar")
    before = master.compiles()
    minion.call("state.apply", "run")
    assert master.compiles() - before == 4
    assert minion.matches("I", "asker:daemon")


@pytest.mark.one_line(3008)
def test_echoed_grains_are_no_change_and_ext_pillar_sees_the_override(lab, route, own):
    master = route.master(pillar_opts=True, ext_pillar=[{"derive": []}])
    master.write("pillar/derive.py", FROM_OVERRIDE, tree="code")
    master.configure(module_dirs=[str(master.path(tree="code"))])
    states = {"refresh": {"saltutil.refresh_pillar": []}, "read": run("probe.pillar", "derived")}
    master.write("run.sls", states)
    minion = own.minion(route.started(master))
    minion.call("saltutil.refresh_pillar", wait=True)
    result = by_id(minion.call("state.apply", "run", pillar={"token": "one-off"}))
    assert (result["refresh"]["changes"], returned(result["read"])) == ({}, "one-off")
    assert by_id(minion.call("state.apply", "run"))["refresh"]["changes"] == {}
    assert not any(minion.salt_call("saltutil.pending").value().values())
