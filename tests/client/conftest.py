import os
from dataclasses import replace
from itertools import chain

import pytest
import trustme

from streamkit_engine.providers import PRESETS


@pytest.fixture(autouse=True)
def no_real_settings(monkeypatch):
    for preset in PRESETS.values():
        for each in preset, *preset.families.values():
            names = (*each.key_variables, each.token_variable, each.url_variable)
            for name in filter(None, chain(names, *each.variables.values())):
                monkeypatch.delenv(name, raising=False)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def certificate(tmp_path):
    """The files of an authority, and of a loopback server that it vouches for."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    return tmp_path / "ca.pem", tmp_path / "server.pem"


@pytest.fixture
def at_vendor(monkeypatch):
    """Makes a loopback address a preset's own."""

    def move(preset, server):
        monkeypatch.setitem(PRESETS, preset, replace(PRESETS[preset], host=server.url))
        return server

    return move
