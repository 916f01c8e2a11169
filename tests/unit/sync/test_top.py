"""What a top file's text shows of the data that its choice depends on."""

from unittest import mock

import pytest

from _modules._saltutil_sync.top import _noting_inputs, inputs_of
from tests.lab.daemons import write


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("base:\n  '*': [app]\ndev:\n  'dev*': [pillar_tools]", ""),
        ("{{ saltenv }}:\r\n  'L@a,b':\r\n    - match: compound\r\n    - app", ""),
        ("dev:\n  'G@role:web': [app]", "grains"),
        ("dev:\n  'role:web':\n    - match:  grain_pcre\n    - app", "grains"),
        ("dev:\n  '10.0.0.0/8': [{'match': 'ipcidr'}, app]", "grains"),
        ("dev:\n  'web* and I@stage:dev': [app]", "grains pillar"),
        ("dev:\n  'J|@stage|dev': [app]", "grains pillar"),
        ("dev:\n  'stage:dev':\n    - match: pillar\n    - app", "grains pillar"),
        ("dev:\n  group:\n    - match: nodegroup\n    - app", "grains pillar"),
        ("{{ salt['config.get']('stage') }}:\n  '*': [app]", "grains pillar"),
        ("{% if x %}\ndev: {'*': [app]}\n{% endif %}", "grains pillar"),
        ("#!py\ndef run(): return choose()", "grains pillar"),
        ("include: [more]", "grains pillar"),
    ],
)
def test_inputs(text, inputs):
    assert inputs_of(text) == set(inputs.split())


@pytest.mark.parametrize(
    ("renderer", "tops", "inputs"),
    [
        ("jinja|yaml", {}, ""),
        ("jinja|yaml", {"dev": ["app"]}, "grains"),
        ("py", {}, "grains pillar"),
    ],
)
def test_inputs_that_the_text_does_not_show(tmp_path, renderer, tops, inputs):
    client = mock.Mock()
    client.cache_file.return_value = write(tmp_path / "top.sls", "base: {'*': [app]}")
    client.master_tops.return_value = tops
    found = set()
    noting = _noting_inputs({"renderer": renderer}, client, found)
    noting.cache_file("salt://top.sls")
    noting.master_tops()
    assert found == set(inputs.split())
