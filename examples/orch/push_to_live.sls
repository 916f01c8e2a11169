{#- Ends when every targeted minion runs what was just pushed, and fails by naming those that do not.

    salt-run state.orchestrate orch.push_to_live \
        pillar='{target: "web*", batch: 50, timeout: 120}'

    Salt's update runners do not fail when a fetch does; only the master's log tells.
#}
{%- set target = pillar.get("target", "*") %}
{%- set saltenv = pillar.get("saltenv") %}
{%- set timeout = pillar.get("timeout", 120) %}
{%- set size = pillar.get("batch", 50) | string %}
{%- if not size | regex_match("^([1-9][0-9]*%?)$") %}
{{ raise("batch must be a whole number above 0, or a percentage such as 10%") }}
{%- endif %}

{#- salt.function's own "batch" drops return codes and minions that are down. So take a roll call,
    which lists the silent ones too, and make each batch a state. #}
{%- set minions = salt.saltutil.cmd(target, "test.ping", tgt_type="compound", expect_minions=True) %}
{%- if size.endswith("%") %}
{%- set size = [(minions | length) * (size[:-1] | int) // 100, 1] | max %}
{%- endif %}

update gitfs:
  salt.runner:
    - name: fileserver.update

{%- if opts.get("ext_pillar", []) | map("first") | select("equalto", "git") | list %}

update git_pillar:
  salt.runner:
    - name: git_pillar.update
    - require_in:
      - salt: sync the master
{%- endif %}

{#- Not salt.runner, which would limit it to this orchestration's own saltenv. #}

clear the file lists:
  module.run:
    - saltutil.runner:
      - name: fileserver.clear_file_list_cache
      - saltenv: null
    - require:
      - salt: update gitfs

{#- Always from base: the master has one set of modules, whichever branch is rolled out. #}

sync the master:
  salt.runner:
    - name: saltutil.sync_all
    - saltenv: base
    - require:
      - module: clear the file lists

{%- for batch in minions | sort | batch(size | int) %}

sync batch {{ loop.index }}:
  salt.function:
    - name: saltutil.sync_all
    - tgt: {{ batch | json }}
    - tgt_type: list
    - expect_minions: True
    - kwarg:
        saltenv: {{ saltenv | json }}
        clean_pillar_cache: True
        wait: True
        timeout: {{ timeout | json }}
    - require:
      - salt: sync the master
{%- else %}

no minion matches the target:
  test.fail_without_changes: []
{%- endfor %}
