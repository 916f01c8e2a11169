"""``saltutil.cmd`` keeps the failures of our functions in a batch, with Salt's client mocked."""

import importlib.util
from unittest import mock

import pytest


@pytest.fixture
def failed(load):
    """Return a function that names the minions which a batch with these returns has failed."""

    def failed(function, returns, answering=(), **kwargs):
        client = mock.MagicMock()
        client.__enter__().cmd_batch.return_value = [{name: returns[name]} for name in returns]
        client.__enter__().cmd_iter.return_value = [{name: {"ret": True}} for name in answering]
        with mock.patch("salt.client.get_local_client", return_value=client):
            result = load()["saltutil.cmd"]("*", function, batch="2", **kwargs)
        return sorted(name for name in result if result[name].get("retcode"))

    return failed


def test_an_error_and_silence_fail_our_functions_and_no_other(failed):
    returns = {"good": {"modules": []}, "refuses": "ERROR: it is bad", "silent": {}}
    assert failed("saltutil.sync_all", returns) == ["refuses", "silent"]
    assert failed("test.echo", returns) == []


def test_a_failure_that_failhard_has_swallowed_still_fails(failed):
    if not importlib.util.find_spec("salt.utils.batch_state"):
        pytest.skip("this Salt passes the failure on before it stops")
    arguments = "saltutil.refresh_pillar", {"good": True}
    assert failed(*arguments, answering=["good", "refuses"], failhard=True) == ["refuses"]
    assert failed(*arguments, answering=["good"], failhard=True) == []
