import docutils.core
import pytest

from tests.lab import REPO
from tests.lab.manual import PAGES, examples


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_valid_and_listed(page):
    assert docutils.core.publish_doctree(page.read_text(), settings_overrides={"halt_level": 2})
    assert page.name == "README.rst" or f"<{page.relative_to(REPO)}>" in PAGES[0].read_text()


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in REPO.glob("tests/integration/**/*.py"))
    assert [text for name, text in examples() if f'example("{name}"' not in tests] == []
