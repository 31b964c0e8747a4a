import pytest

from graphport.plugin import Library, find_record


@pytest.fixture(scope="session")
def ov():
    """OpenVINO itself. A plain import would start its telemetry."""
    return find_record(Library, "openvino").load()


@pytest.fixture
def pretend(ov, monkeypatch):
    """Change what the CPU says that it can do, and list the settings of each compilation."""

    def pretend(*capabilities):
        seen = []
        get_property, compile_model = ov.Core.get_property, ov.Core.compile_model

        def reported(core, device, key):
            faked = key == "OPTIMIZATION_CAPABILITIES"
            return list(capabilities) if faked else get_property(core, device, key)

        def recorded(core, model, device, settings):
            seen.append(settings)
            return compile_model(core, model, device, settings)

        monkeypatch.setattr(ov.Core, "get_property", reported)
        monkeypatch.setattr(ov.Core, "compile_model", recorded)
        return seen

    return pretend
