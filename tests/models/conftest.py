import pytest
from support import need


@pytest.fixture(autouse=True)
def _quiet_and_offline(monkeypatch, tmp_path, no_other_warnings):
    monkeypatch.setattr(need("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
