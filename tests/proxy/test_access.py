import socket

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.apis import ask
from tests.support.routes import route_table
from tests.support.server import tapster

# Knocking on this one with the key would stop the server.
QUIT = ("POST", "/ui/status/quit")
# Signing out ends a cookie, so it comes last.
ROUTES = sorted((r for r in route_table() if r != QUIT), key=lambda r: r[1] == "/ui/logout")
PAGE = [(method, path) for method, path in ROUTES if path == "/" or path.startswith("/ui/")]
OPEN = [("GET", "/health"), ("POST", "/ui/login"), ("GET", "/ui/static/1")]
FRIEND = "http://localhost:8000"


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    config = folder / "config.toml"
    config.write_text(
        f'allowed_hosts = ["Llm.Example"]\nallowed_origins = ["{FRIEND}/"]\napi_keys = ["guest"]'
    )
    flags = ("-m", tiny_model(), "-t", 1, "--config", config, "--api-key", "s3cret", "--verbose")
    with tapster(folder, *flags) as running:
        yield running


def knock(server, method, path, headers):
    """The status and the text of the answer."""
    if method != "WS":
        response = server.client.request(method, path, headers=headers)
        return response.status_code, response.text
    others = {name: value for name, value in headers.items() if name != "Host"}
    address = f"ws://{headers.get('Host', f'127.0.0.1:{server.port}')}{path}"
    try:
        with (
            socket.create_connection(("127.0.0.1", server.port)) as line,
            connect(address, sock=line, additional_headers=others),
        ):
            return 101, ""
    except InvalidStatus as refusal:
        return refusal.response.status_code, refusal.response.body.decode()


def refused(server, status, **headers):
    return [route for route in ROUTES if knock(server, *route, headers)[0] == status]


def test_with_a_key_every_route_needs_it_but_health_and_the_form_that_asks(guarded):
    assert ("WS", "/ui/chats/1/socket") in ROUTES
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "s3cret"}):
        assert refused(guarded, 401, **headers) == [r for r in ROUTES if r not in OPEN]
    assert knock(guarded, *QUIT, {})[0] == 401
    assert knock(guarded, *QUIT, {"X-API-Key": "guest"})[0] in (401, 403)
    assert refused(guarded, 401, Authorization="Bearer s3cret") == []
    assert refused(guarded, 401, **{"X-API-Key": "s3cret"}) == []


def test_a_further_key_opens_the_apis_but_no_chat_and_no_prompt(guarded):
    guest = {"X-API-Key": "guest"}

    assert refused(guarded, 401, **guest) == [route for route in PAGE if route not in OPEN]
    assert knock(guarded, "GET", "/tapster/last-prompt", guest)[0] == 403
    assert guarded.client.post("/ui/login", data={"key": "guest"}).status_code == 403


def test_the_pages_cookie_opens_the_page_only(guarded):
    cookie = guarded.client.post("/ui/login", data={"key": "s3cret"}).headers["set-cookie"]
    guarded.client.cookies.clear()

    assert "s3cret" not in cookie and "HttpOnly" in cookie and "SameSite=strict" in cookie
    kept_out = refused(guarded, 401, Cookie=cookie.partition(";")[0])
    assert kept_out == [route for route in ROUTES if route not in (*PAGE, *OPEN)]


def test_keys_share_no_cache_and_no_reply_and_stay_out_of_the_log_with_their_prompts(guarded):
    prompt = "The ferryman's password is marmalade. " * 4

    def as_holder_of(key):
        guarded.client.headers["X-API-Key"] = key
        try:
            polled = guarded.post("/api/extra/generate/check", genkey="g")["results"][0]["text"]
            answer = ask(guarded, "kobold", prompt, max_length=8, genkey="g", ban_eos_token=True)
        finally:
            del guarded.client.headers["X-API-Key"]
        return answer.timings["cache_n"] > 0, polled != ""

    seen = list(map(as_holder_of, ("s3cret", "guest", "s3cret", "guest")))

    assert seen == [(False, False), (False, False), (True, True), (True, True)]
    assert not any(word in guarded.log for word in ("s3cret", "guest", "marmalade"))


def test_an_allowed_origin_reaches_the_apis_but_not_the_page(guarded):
    kept_out = refused(guarded, 403, Origin=FRIEND, Authorization="Bearer s3cret")

    assert kept_out == [("GET", "/tapster/last-prompt"), *PAGE]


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
    for route in ROUTES:
        status, text = knock(server, *route, headers)
        assert (status, setting in text) == (403, True), route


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
