{#- Brings a new minion's code, grains and pillar up to date, and only then applies its states. #}
{%- set minion = [pillar.minion] | json %}

{#- A minion may be running states as it starts, so the two steps that run states queue behind those.
    Salt takes a minion whose job is queued for a silent one, once this many seconds have passed. #}
{%- set patience = 1800 %}

{#- A minion announces every start, and from Salt 3008 every reconnection, as after a restart of
    the master. One that has run states has this file, and is left alone. It sends the event a
    moment before it listens for jobs, so ask it up to three times. #}
{%- set question %}{% raw %}
  {%- if salt["file.file_exists"](opts.cachedir ~ "/highstate.cache.p") -%} old
  {%- elif "saltutil.hook_status" in salt -%} new
  {%- else -%} stock
  {%- endif -%}
{% endraw %}{% endset %}
{%- set answers = [] %}
{%- for attempt in range(3) if not answers %}
{%-   set returns = salt["saltutil.cmd"](
        [pillar.minion], "slsutil.renderer", tgt_type="list",
        kwarg={"string": question | trim, "default_renderer": "jinja"}) %}
{%-   do answers.extend(
        returns.values() | map(attribute="ret") | select("in", ["old", "new", "stock"])) %}
{%- endfor %}

{%- if not answers %}

the minion did not say whether it is new:
  test.fail_without_changes

{%- elif answers == ["old"] %}

the minion has had its first run:
  test.nop

{%- else %}

{#- A new minion still has stock Salt's sync, which rejects "wait". That sync also deletes the modules
    of each environment that it is not given, or that a typo in the top file hides. So this copies
    the one file, which fetches its helpers by itself. The minion renders the inner Jinja. #}

deliver saltutil-wait:
  salt.function:
    - name: state.template_str
    - tgt: {{ minion }}
    - tgt_type: list
    - expect_minions: True
    - timeout: {{ patience }}
    - kwarg:
        queue: True
        tem: |
          {%- raw %}
          saltutil-wait:
          {%- if "saltutil.hook_status" in salt %}
            test.nop
          {%- else %}
            file.managed:
              - name: {{ (opts.extension_modules ~ "/modules/saltutil.py") | json }}
              - source: salt://_modules/saltutil.py?saltenv=base
              - makedirs: True
              - replace: False
          {%- endif %}
          {%- endraw %}

{#- Arriving in the waiting sync, the minion's first modules would count as a push, and an old broken
    one among them would be refused. Stock Salt rejects wait=False, so its sync cannot run here.
    A minion that had saltutil-wait already is spared this, which forces any push in. #}

sync the modules:
{%- if answers == ["new"] %}
  test.nop:
{%- else %}
  salt.function:
    - name: saltutil.sync_modules
    - tgt: {{ minion }}
    - tgt_type: list
    - expect_minions: True
    - kwarg: {wait: False}
{%- endif %}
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
      - sync the modules

highstate:
  salt.state:
    - tgt: {{ minion }}
    - tgt_type: list
    - highstate: True
    - queue: True
    - timeout: {{ patience }}
    - require:
      - salt: sync and wait

{%- endif %}
