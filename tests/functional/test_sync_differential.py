"""Random trees, synced by stock Salt and by us, give the same results and the same files."""

import pathlib
import shutil
import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lab.daemons import write

ENVS = ["base", "dev", "qa"]
FORMS = ["modules", "utils"]
FILES = ["a.py", "b.py", "a.so", "c.zip", "d.pyx", "notes.txt", "pkg/__init__.py", "pkg/deep/a.py"]
NAMES = ["a", "b", "c", "pkg.__init__", "pkg.deep.a", "absent"]

paths = st.tuples(*map(st.sampled_from, (ENVS, ["_modules", "_utils", "_modules2", "x"], FILES)))
trees = st.dictionaries(paths, st.sampled_from(["", "x = 1", "x = 2", "def ("]), max_size=25)
names = st.lists(st.sampled_from(NAMES), max_size=4, unique=True)
rules = st.dictionaries(st.sampled_from(FORMS), names)
saltenvs = st.lists(st.sampled_from(ENVS), min_size=1, max_size=3)
calls = st.fixed_dictionaries(
    {"saltenv": saltenvs | saltenvs.map(",".join)},
    optional=dict.fromkeys(("extmod_whitelist", "extmod_blacklist"), rules | names.map(",".join)),
)
configs = st.fixed_dictionaries(
    {"clean_dynamic_modules": st.booleans()},
    optional={"extmod_whitelist": rules, "extmod_blacklist": rules},
)


def files(folder):
    return {
        str(path.relative_to(folder)): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.glob("**/*")
    }


@settings(max_examples=40)
@given(configs, st.lists(st.tuples(trees, calls), min_size=2, max_size=3))
def test_same_results_and_files(load, config, rounds):
    with tempfile.TemporaryDirectory() as name:
        root = pathlib.Path(name)
        loaders = {
            side: load(
                stock=side == "stock",
                file_roots={env: [str(root / "roots" / env)] for env in ENVS},
                cachedir=str(root / side / "cache"),
                extension_modules=str(root / side / "extmods"),
                # The loader would otherwise try to import the random files.
                lazy_loader_strict_matching=True,
                **config,
            )
            for side in ("stock", "ours")
        }
        for tree, call in rounds:
            shutil.rmtree(root / "roots", ignore_errors=True)
            (root / "roots/base").mkdir(parents=True)  # without any root, we delete nothing
            for path, content in tree.items():
                write(root.joinpath("roots", *path), content)
            for form in FORMS:
                stock, ours = (
                    loader[f"saltutil.sync_{form}"](refresh=False, **call)
                    for loader in loaders.values()
                )
                assert ours == stock
            assert files(root / "ours/extmods") == files(root / "stock/extmods")
