"""What Status and the log tell a user who has no terminal, and the switches on Status."""

import re
import ssl

import httpx2
import pytest
import trustme

from tapster.proxy.http.phone import home_addresses
from tests.support.models import one_layer_model
from tests.support.server import tapster
from tests.support.site import submit
from tests.support.waiting import until

FRONTEND = "https://lite.example"


def status(server):
    return server.client.get("/ui/status").text


def test_each_refusal_is_logged_once_with_its_remedy_and_shown(server):
    before = len(server.log)
    server.client.post("/completion", json={"prompt": "Secret words. " * 3000})
    server.client.post("/v1/chat/completions", json={"messages": "Secret words."})
    server.client.get("/api/v9/odd%0AERROR")

    too_long, malformed, unknown = server.log[before:].splitlines()
    assert "/completion was refused (400)" in too_long and "Lower the context size" in too_long
    assert "messages" in malformed and "Check the API type" in unknown
    assert "Secret" not in server.log and "Lower the context size" in status(server)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"max_context_length": 32768}, "context size of 32,768 is over"),
        ({"sampler_seed": 7}, "Set the seed to -1"),
        ({"prompt": "[INST] Hi [/INST]"}, "format Mistral, but this model was trained on ChatML"),
    ],
)
def test_a_setting_that_works_against_the_user_is_pointed_out_until_it_goes(server, fields, advice):
    def advised(**changes):
        prompt = "<|im_start|>user\nWhat is [INST]?<|im_end|>\n"
        server.post("/api/v1/generate", **{"prompt": prompt, "max_length": 1, **changes})
        return "".join(re.findall(r"Worth changing</h2>(.*)", status(server)))

    assert advice in advised(**fields)
    assert advised() == ""


def test_the_waiting_that_the_cache_saved_is_totalled(server):
    def saved():
        return float(re.search(r"has saved</dt><dd>about ([\d.]+) s", status(server))[1])

    prompt = "The river is high today. " * 600
    server.post("/completion", prompt=prompt, n_predict=1)
    before = saved()
    for _ in range(5):
        server.post("/completion", prompt=prompt, n_predict=1)

    assert saved() > before and "The cache has saved about" in server.log


def test_a_foreign_origin_is_named_and_one_click_allows_it(server):
    def preflight():
        headers = {"Origin": FRONTEND, "Access-Control-Request-Method": "POST"}
        return server.client.options("/api/v1/generate", headers=headers)

    assert submit(server, "/ui/status/origins", origin=FRONTEND, to="on").status_code == 400
    assert preflight().status_code == 403
    assert FRONTEND in server.log and f'value="{FRONTEND}"' in status(server)

    submit(server, "/ui/status/origins", origin=FRONTEND, to="on")
    assert preflight().headers["access-control-allow-origin"] == FRONTEND
    assert server.client.get("/ui/status", headers={"Origin": FRONTEND}).status_code == 403

    submit(server, "/ui/status/origins", origin=FRONTEND, to="off")
    assert preflight().status_code == 403


@pytest.mark.slow
def test_one_switch_opens_it_to_a_phone_with_a_key_and_closes_it_again(tmp_path, open_page):
    if not home_addresses():
        pytest.skip("This machine is on no private network.")
    with tapster(tmp_path, one_layer_model(), "-t", 1) as server:
        submit(server, "/ui/status/phone", to="on")
        url, key = re.search(r"open <code>(.*?)</code>.*?<code>(.*?)<", status(server)).groups()
        assert "<svg" in server.client.get("/ui/status/phone.svg").text
    with (
        tapster(tmp_path, one_layer_model(), "-t", 1, port=server.port) as server,
        httpx2.Client(base_url=url, trust_env=False) as phone,
    ):
        assert phone.get("/v1/models").status_code == phone.get("/").status_code == 401
        assert server.client.get("/v1/models").status_code == 200
        phone.headers["X-API-Key"] = key
        assert phone.get("/ui/models").is_success and key not in server.log
        folder = {"folder": str(tmp_path)}
        answer = phone.post("/ui/models/folders", data=folder, headers={"Origin": url})
        assert answer.status_code == 403

        server.url, own = url, server.url
        page = open_page(server)
        page.goto(f"/#key={key}")
        page.get_by_role("heading", name="Characters").wait_for()
        assert key not in page.url and own != url

        submit(server, "/ui/status/phone", to="off")
        with pytest.raises(httpx2.TransportError):
            until(lambda: phone.get("/v1/models").status_code not in (200, 401))


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--ssl-cert-file {0} --ssl-key-file {1}", "--ssl {0} {1}"])
def test_it_serves_tls_under_either_peers_flags_and_quits_from_the_page(
    tiny_model, tmp_path, flags
):
    authority, trust = trustme.CA(), ssl.create_default_context()
    certificate, files = authority.issue_cert("127.0.0.1"), (tmp_path / "c.pem", tmp_path / "k.pem")
    certificate.cert_chain_pems[0].write_to_path(files[0])
    certificate.private_key_pem.write_to_path(files[1])
    authority.configure_trust(trust)
    server = tapster(tmp_path, tiny_model(), "-t", 1, *flags.format(*files).split())
    server.client = httpx2.Client(
        base_url=server.url.replace("http", "https"), verify=trust, trust_env=False
    )

    with server:
        assert server.post("/completion", prompt="Hi", n_predict=1)["stop"]
        assert "has stopped" in submit(server, "/ui/status/quit").text
        assert server.process.wait(30) == 0
