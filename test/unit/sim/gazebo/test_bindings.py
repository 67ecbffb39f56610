import os
from types import SimpleNamespace

import pytest

from deep_forest_core.errors import MissingDependencyError
from deep_forest_sim.gazebo import bindings


def load_with_installed_modules(monkeypatch, installed_names):
    def import_fake_module(name):
        if name not in installed_names:
            raise ImportError(f"No module named {name!r}")
        return SimpleNamespace(name=name)

    monkeypatch.setattr(bindings, "import_module", import_fake_module)
    return bindings.load_bindings.__wrapped__()


@pytest.mark.parametrize(
    "module_names",
    [("gz.transport", "gz.msgs"), ("gz.transport14", "gz.msgs11"), ("gz.transport13", "gz.msgs10")],
    ids=["Jetty", "Ionic", "Harmonic"],
)
def test_load_bindings_selects_newest_complete_release(monkeypatch, module_names):
    loaded = load_with_installed_modules(monkeypatch, {*module_names, "gz.transport13", "gz.msgs"})
    assert (loaded.transport.name, loaded.messages.name) == module_names


def test_load_bindings_raises_when_no_release_is_installed(monkeypatch):
    with pytest.raises(MissingDependencyError, match="Python modules are missing"):
        load_with_installed_modules(monkeypatch, set())


def test_load_bindings_changes_only_gz_ip(monkeypatch):
    monkeypatch.delenv("GZ_IP")
    expected = {**os.environ, "GZ_IP": "127.0.0.1"}
    load_with_installed_modules(monkeypatch, {"gz.transport", "gz.msgs"})
    assert dict(os.environ) == expected
