"""What a top file's text shows of the data that its choice depends on."""

import pytest

from _modules._saltutil_salt_top import inputs_of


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
