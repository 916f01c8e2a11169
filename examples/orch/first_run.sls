{#- Brings a starting minion's code, grains and pillar up to date, and only then applies its states. #}
{%- set minion = [pillar.minion] | json %}

{#- A new minion still has stock Salt's sync, which rejects "wait". #}

deliver saltutil-wait:
  salt.function:
    - name: saltutil.sync_modules
    - tgt: {{ minion }}
    - tgt_type: list
    - expect_minions: True
    - kwarg: {saltenv: base}
    # A minion sends its start event a moment before it listens for jobs.
    - retry: {attempts: 3, interval: 1}

{#- That has deleted the modules of other environments. Coming back in the waiting sync, they would
    count as a push, and an old broken one among them would be refused. #}

restore the other environments:
  salt.function:
    - name: saltutil.sync_modules
    - tgt: {{ minion }}
    - tgt_type: list
    - expect_minions: True
    - require:
      - salt: deliver saltutil-wait

sync and wait:
  salt.function:
    - name: saltutil.sync_all
    - tgt: {{ minion }}
    - tgt_type: list
    - expect_minions: True
    - kwarg: {wait: True, timeout: 120}
    # A top file whose Jinja needs a custom grain renders only once the first attempt has synced it.
    - retry: {attempts: 3, interval: 1}
    - require:
      - salt: restore the other environments

highstate:
  salt.state:
    - tgt: {{ minion }}
    - tgt_type: list
    - highstate: True
    - require:
      - salt: sync and wait
