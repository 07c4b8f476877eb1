from pathlib import Path

import pytest

from tapster.presets.files.library import Library
from tapster.proxy.app import build_app
from tapster.proxy.config import Config
from tapster.proxy.service import Service
from tests.support.server import tapster

PATHS = [route.path for route in build_app(Service(Library(Path())), Config()).routes]
FRIEND = "http://localhost:8000"


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    config = folder / "config.toml"
    config.write_text(f'allowed_hosts = ["Llm.Example"]\nallowed_origins = ["{FRIEND}/"]')
    with tapster(folder, "-m", tiny_model(), "--config", config, "--api-key", "s3cret") as running:
        yield running


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_with_a_key_every_route_but_health_needs_it(guarded, method):
    def statuses(**headers):
        return {
            path: guarded.client.request(method, path, headers=headers).status_code
            for path in PATHS
        }

    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "s3cret"}):
        assert [path for path, status in statuses(**headers).items() if status != 401] == [
            "/health"
        ]
    assert 401 not in statuses(Authorization="Bearer s3cret").values()
    assert 401 not in statuses(**{"X-API-Key": "s3cret"}).values()
    assert "s3cret" not in guarded.log


def test_a_refusal_is_in_the_routes_dialect(guarded):
    assert guarded.client.get("/api/v1/model").json()["detail"]["type"] == "unauthorized"
    assert guarded.client.get("/props").json()["error"]["code"] == 401
    assert guarded.client.get("/v1/models").json()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"Host": "rebound.example:5001"}, "allowed_hosts"),
        ({"Host": "localhost.example"}, "allowed_hosts"),
        ({"Origin": "https://page.example"}, "allowed_origins"),
        ({"Origin": FRIEND}, "allowed_origins"),
        ({"Origin": "null"}, "allowed_origins"),
    ],
)
def test_an_unknown_host_or_a_foreign_origin_is_told_the_setting(server, headers, setting):
    for path in PATHS:
        response = server.client.get(path, headers=headers)
        assert (response.status_code, setting in response.text) == (403, True)


@pytest.mark.parametrize("host", ["localhost:5001", "127.0.0.1", "[::1]:5001"])
def test_this_machines_names_and_its_own_origin_pass(server, host):
    response = server.client.get("/v1/models", headers={"Host": host, "Origin": f"http://{host}"})

    assert response.status_code == 200
    assert "access-control-allow-origin" not in response.headers


def test_listed_hosts_pass_and_listed_origins_get_cors(guarded):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }

    preflight = guarded.client.options("/v1/completions", headers={"Origin": FRIEND, **asked})
    refused = guarded.client.get("/v1/models", headers={"Origin": FRIEND})

    assert guarded.client.get("/health", headers={"Host": "llm.example:80"}).status_code == 200
    assert (preflight.status_code, refused.status_code) == (200, 401)
    assert {r.headers["access-control-allow-origin"] for r in (preflight, refused)} == {FRIEND}
