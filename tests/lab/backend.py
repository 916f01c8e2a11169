"""A file server backend that fails in the way that the master's ``fault`` file names."""

import os
import pathlib

CUT = "_modules/cut.py"


def _fault():
    path = pathlib.Path(__opts__["conf_file"]).with_name("fault")
    return path.read_text() if path.exists() else None


def _fail_at(step):
    if _fault() == step:
        raise RuntimeError("storage is offline")


def _losing_the_race(makedirs):
    """Wrap *makedirs*, to create a folder of gitfs's just after another worker has."""

    def lose(path, *args, **kwargs):
        if "gitfs" in str(path) and str(path).endswith("_modules") and _fault() == "collide":
            makedirs(path, exist_ok=True)
        return makedirs(path, *args, **kwargs)

    return lose


def envs():
    return ["base"]


def file_list(load):
    _fail_at("list")
    return [CUT] if _fault() == "cut" else []


def find_file(path, saltenv, **kwargs):
    if _fault() == "collide" and os.makedirs.__name__ == "makedirs":
        os.makedirs = _losing_the_race(os.makedirs)
    if path == "_modules/probe.py":
        _fail_at("hash")
    if path == "top.sls":
        _fail_at("top")
        if saltenv == "prod":
            _fail_at("prod top")
    return {"path": path, "rel": path} if path == CUT else {}


def file_hash(load, fnd):
    return {"hash_type": "sha256", "hsum": "0" * 64}


def serve_file(load, fnd):
    if load["loc"]:
        _fail_at("cut")
    return {"data": "first_half = True\n", "dest": fnd["rel"]}
