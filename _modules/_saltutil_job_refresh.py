"""One refresh of the daemon and of the calling job, side by side."""

from __future__ import annotations

import logging
from typing import NamedTuple

from salt.exceptions import CommandExecutionError

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_protocol import Changes, Done, Request
from ._saltutil_core_report import fingerprint
from ._saltutil_job_link import Link
from ._saltutil_job_session import Session
from ._saltutil_salt_imports import restart_needed

log = logging.getLogger(__name__)


class Refreshed(NamedTuple):
    answers: list[Done]  # One per master, or none without a daemon.
    changes: list[Changes]  # Only if the request asks for details.


def refresh(session: Session, request: Request) -> Refreshed:
    """Return once the daemon and the job are up to date. On a failure the job stays as it is."""
    job, link = session.job, session.connect()
    if job.continues_after_call and request["new_code"] and (cause := restart_needed(session.opts)):
        raise CommandExecutionError(cause)
    if link is None:
        # A lone salt-call compiled its pillar as it started. This sync may have mended it.
        if protocol.PILLAR in request["steps"] and session.invocation.pillar.get("_errors"):
            job.take_part()
        if request["force_refresh"] and not job.continues_after_call:
            job.read_grains(force=True)
        fetch(session, request)
        return Refreshed([], job.apply(request["details"]))
    answers = _with_daemon(session, link, request)
    changes = [answer["changed"] for answer in answers]
    for answer in answers:
        if answer["outcome"] != protocol.FRESH:
            log.warning("Master %s was left out: %s", answer["name"], answer["cause"])
    return Refreshed(answers, [*changes, *job.apply(request["details"])])


def fetch(session: Session, request: Request) -> None:
    """Fetch for the job what *request* refreshes in the daemon, if the job continues."""
    _fetch_grains(session, request)
    _fetch_pillar(session, request)


def _fetch_grains(session: Session, request: Request) -> None:
    reloads = protocol.PILLAR in request["steps"] or protocol.MODULES in request["steps"]
    if session.job.continues_after_call and reloads:
        session.job.fetch_grains(request["force_refresh"])


def _fetch_pillar(session: Session, request: Request) -> None:
    if session.job.continues_after_call and protocol.PILLAR in request["steps"]:
        link = session.daemon
        session.job.fetch_pillar(request["clean_cache"], link.check if link else None)


def _with_daemon(session: Session, link: Link, request: Request) -> list[Done]:
    """Refresh both, so that the master ends up targeting by the daemon's pillar.

    The master targets by the pillar that it compiled last. Where the job's is likely to differ,
    the job goes first. Otherwise both compile at once, and the daemon again if they do differ.
    """
    job = session.job
    compiles = job.continues_after_call and protocol.PILLAR in request["steps"]
    try:
        # First, because a grain that hangs would block the daemon, and this job's return with it.
        _fetch_grains(session, request)
    except CommandExecutionError:
        # The daemon meets the same fault, and shows what it keeps. It is to compile nothing.
        if session.deadline.left:
            link.request({**request, "steps": [protocol.MODULES]} if request["keep"] else request)
            link.outcomes(job.origin)
        raise
    if compiles and job.has_own_pillarenv:
        _fetch_pillar(session, request)
        link.request(request)
        return link.outcomes(job.origin)
    link.request({**request, "fingerprint": compiles})
    try:
        _fetch_pillar(session, request)
    except CommandExecutionError:
        if session.deadline.left:  # Let the daemon end, so that it shows what it keeps.
            link.outcomes(job.origin)
        raise
    answers = link.outcomes(job.origin)
    theirs = [answer.get("fingerprint") for answer in answers]
    if compiles and fingerprint(job.last_compiled, link.key) not in theirs:
        link.request(request)
        changed = {answer["name"]: answer["changed"] for answer in answers}
        answers = link.outcomes(job.origin)
        for answer in answers:
            for kind, keys in changed.get(answer["name"], {}).items():
                answer["changed"].setdefault(kind, []).extend(keys)
    return answers
