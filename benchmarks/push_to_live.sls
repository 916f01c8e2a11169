{#- The baseline of benchmarks/fleet.py: a rollout as an orchestration, with Salt's own runners.

    It takes the pillar keys target (compound, '*' by default), saltenv, batch, timeout and commit.
#}
{%- set target = pillar.get("target", "*") %}
{%- set saltenv = pillar.get("saltenv") %}
{%- set timeout = pillar.get("timeout", 120) %}
{%- set fetch_timeout = (timeout | float) or 120 %}
{%- set commit = pillar.get("commit") %}
{%- if "commit" in pillar and not commit | string | regex_match("^([0-9a-f]{7,64})$") %}
{{ raise("commit must be a git commit hash") }}
{%- endif %}
{%- set size = pillar.get("batch", 50) | string %}
{%- if not size | regex_match("^([1-9][0-9]*%?)$") %}
{{ raise("batch must be a whole number above 0, or a percentage such as 10%") }}
{%- endif %}

{#- salt.function's own "batch" drops return codes and minions that are down. So ping first,
    which lists the silent ones too, and make each batch a state. #}
{%- set minions = salt.saltutil.cmd(target, "test.ping", tgt_type="compound", expect_minions=True) %}
{%- if size.endswith("%") %}
{%- set size = [(minions | length) * (size[:-1] | int) // 100, 1] | max %}
{%- endif %}

update gitfs:
  salt.runner:
    - name: fileserver.update

{#- That runner always succeeds. But gitfs serves each commit that it has as an environment, and
    if this fetch lost the lock, the master's own next one brings the commit. #}
{%- if commit %}

gitfs has the commit:
  loop.until:
    - name: saltutil.runner
    - m_args: [fileserver.file_list]
    - m_kwargs: {backend: gitfs, saltenv: {{ commit | string | json }}}
    - condition: isinstance(m_ret, list) and len(m_ret) > 0
    - period: 3
    - timeout: {{ fetch_timeout }}
    - require:
      - salt: update gitfs
    - require_in:
      - module: clear the file lists
{%- endif %}

{#- This runner succeeds too, but gives False for a remote that it could not fetch. #}
{%- if opts.get("ext_pillar", []) | map("first") | select("equalto", "git") | list %}

update git_pillar:
  loop.until:
    - name: saltutil.runner
    - m_args: [git_pillar.update]
    - condition: isinstance(m_ret, dict) and False not in m_ret.values()
    - period: 3
    - timeout: {{ fetch_timeout }}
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
