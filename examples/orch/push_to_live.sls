{#- Ends when every targeted minion runs what was just pushed, and fails by naming those that do not.
    Put it in your state tree under orch/, and run:

    salt-run state.orchestrate orch.push_to_live \
        pillar="{target: 'web*', batch: 50, timeout: 120, commit: $(git rev-parse HEAD)}"

    It takes the pillar keys target (compound, '*' by default), saltenv, batch, timeout and commit.
    The master's own pillar can supply them too, so keep them out of any pillar that matches '*'.

    Unlike the runner saltutil.rollout:

    * It syncs the master with Salt's own sync, which tries nothing first and deletes modules that
      were put there by hand. And it does not check which modules a minion has received.
    * Each batch waits for its slowest minion, and it always goes on to the end.
    * The minions must have saltutil-wait already. A push that moves minions to another
      environment may need a second run.
    * It fetches only one branch of an __env__ git_pillar remote, and tries a failed fetch again
      until the timeout.
    * It notices a failed gitfs fetch only through "commit", which it asks gitfs for as a saltenv.
      That always fails where gitfs serves no hashes: with 3008's gitcli provider, without sha in
      gitfs_ref_types, or behind a saltenv whitelist or disable_saltenv_mapping. It always passes
      if any remote has a fallback or all_saltenvs, and for a commit that was fetched earlier on
      another branch.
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

{#- salt.function's own "batch" drops return codes and minions that are down. So take a roll call,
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
