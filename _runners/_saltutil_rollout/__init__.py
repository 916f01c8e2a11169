"""``salt-run saltutil.rollout``, the part of saltutil-wait that runs on the master.

Start at ``run.py``, which has one rollout from start to end. It goes through these in turn:

1. Is the call in order?

   * ``callers.py``: who may roll out.
   * ``arguments.py``: what they have asked for.

2. Bring the master up to date.

   * ``git.py``: fetch gitfs and git_pillar, and tell which commits they serve.
   * ``served.py``: clear the caches, and tell what the file server holds.
   * ``master.py``: sync the master's own modules. Only this file uses the minions' code.

3. Take the minions through their jobs.

   * ``target.py``: which minions to expect.
   * ``fleet.py``: which minion starts when, and how long to wait for it.
   * ``plan.py``: the jobs that one minion needs.
   * ``then.py``: whether a function of ``then`` has passed.
   * ``bus.py``: publish the jobs, and hear their returns.

4. ``report.py`` puts the outcome into words, and builds the result.

``saltutil_rollout.py`` imports this package under a name of its own, and does not run this file.
"""
