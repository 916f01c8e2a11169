{#- A reactor cannot order its actions, so an orchestration does. #}
first run:
  runner.state.orchestrate:
    - args:
      - mods: orch.first_run
      - pillar:
          minion: {{ data.id | json }}
