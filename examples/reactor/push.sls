{#- Rolls out when a git hook or a CI job announces a push:

        salt-call event.send deploy/push commit=$(git rev-parse HEAD)

    Any minion can send any tag, so name the one that may. The event chooses nothing but the commit.
    The json filter keeps that as one string, and the runner refuses all but a hash. -#}
{%- set sender = "ci" %}

{%- if data.get("id") == sender %}
roll out:
  runner.saltutil.rollout:
    - args:
      - target: "*"
      - max_failures: 3
      - commit: {{ data.get("data", {}).get("commit", "") | string | json }}
{%- endif %}
