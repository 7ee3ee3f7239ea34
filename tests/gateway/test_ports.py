import socket

import pytest

from model_runtime.config import StartupError
from slotstream.gateway import ports
from slotstream.settings_loader import load_settings


def test_reserved_ports_admit_gateways_but_no_other_server_even_before_one_listens():
    with ports.reserved(load_settings(port=0, http_port=0)) as settings:
        assert len({0, settings.port, settings.http_port}) == 3
        with pytest.raises(StartupError, match="already in use; choose another --port"):
            ports.bind(settings.host, settings.port, "port")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((settings.host, settings.port))
        for listener in [ports.bind(settings.host, settings.port, "", shared=True) for _ in "ab"]:
            listener.close()


def test_a_port_that_another_server_would_share_is_not_reserved():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        settings = load_settings(port=0, http_port=other.getsockname()[1])
        with pytest.raises(StartupError, match="another --http-port"), ports.reserved(settings):
            pass
