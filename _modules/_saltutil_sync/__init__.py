"""The sync: plan a push, judge it before it is live, and then install it or refuse all of it.

This layer builds on the refresh layer, the flat ``_saltutil_*.py`` files, which never import it.
To see how a push is refused, read the first five files. ``engine.py`` and ``workspace.py`` show why
the minion is then as it was: new files wait in a private folder until the verdict. The install
renames one at a time, so a job that is killed in that instant leaves a part of a push, until the
next sync.

==================  ===========================================================================
``call.py``         A sync on a minion, from top to bottom
``judge.py``        The verdict on a push, and the rule by which it is refused
``trial.py``        Loading each module with Salt's loaders, in a child process
``push.py``         Running the stock function to learn what it would sync, and installing that
``record.py``       Which modules count as pushed, and what else is kept on disk
``engine.py``       Which files would change, and installing them
``server.py``       The file server, as one sync sees it
``workspace.py``    Changing the live files while other syncs run
``top.py``          Which environments the top file chooses
``wanted.py``       The files to ask for although the master does not list them yet
``restart.py``      The modules that only a restart makes live
``files.py``        The synced files and their names
``own.py``          Which of them are saltutil-wait's own
``apply.py``        The ``saltutil.apply`` state: a sync, and then the states anew
``master.py``       The master's own sync, which is all that the rollout uses of this layer
``workers.py``      Which of the master's modules need a restart of the master
==================  ===========================================================================
"""
