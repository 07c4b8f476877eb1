"""What release 0.1.0 wrote and offered still works.

The files in released/0.1.0 were written by that release, at commit e77bac6: a config, a data folder,
the answers that it gave from them, and a list of its flags, keys, settings and routes.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tapster.cli.main import main
from tapster.native.settings import CacheSettings
from tapster.presets.files.schema import Character, Format
from tapster.presets.settings.aliases import NAMES
from tapster.proxy.config import Config, ModelEntry
from tests.support.routes import route_table
from tests.support.server import ServerProcess
from tests.support.site import OpenChat
from tests.support.waiting import until

RELEASE = Path(__file__).with_name("released") / "0.1.0"
ANSWERS, SURFACE = (
    json.loads((RELEASE / f"{name}.json").read_text("utf-8")) for name in ("answers", "surface")
)


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    copy = shutil.copytree(RELEASE, tmp_path_factory.mktemp("release") / "copy")
    shutil.copy(tiny_model(), copy / "tiny.gguf")
    return copy


@pytest.fixture(scope="module")
def server(folder):
    command = [sys.executable, "-m", "tapster.proxy", "--config", folder / "config.toml"]
    with ServerProcess(command, folder) as running:
        yield running


def test_every_stored_file_is_usable(folder, capsys):
    assert main(["list", "--config", str(folder / "config.toml")]) == 0

    listed = capsys.readouterr().out
    stems = {path.stem for path in (folder / "data").glob("*/*")}
    assert len(stems) == 7 and stems <= set(listed.split())
    assert "UNUSABLE" not in listed


@pytest.mark.parametrize("stem", ANSWERS["prompts"])
def test_a_character_gives_the_same_prompt_and_settings(server, stem):
    asked = [{"role": "user", "content": "An otter on the bridge!"}]
    server.post("/v1/chat/completions", model=f"character/{stem}", messages=asked)
    prompt = server.client.get("/tapster/last-prompt").json()["prompt"]

    answer = server.post("/completion", model=f"character/{stem}", prompt="Hi", seed=1)

    assert prompt == ANSWERS["prompts"][stem]
    assert answer["generation_settings"].items() >= ANSWERS["settings"][stem].items()


def test_chats_open_whole_and_go_on(server):
    imported, played = (OpenChat(server, url) for url in ANSWERS["chats"])

    assert [imported.rows, played.rows] == list(ANSWERS["chats"].values())
    assert "The crossing" in played.page and "Otters bite." in played.inspection
    assert server.client.get("/ui/characters/maren/portrait").content.startswith(b"\x89PNG")
    played.do("send", text="Take me over.")
    until(lambda: played.rows[-1]["mes"] == "*aaaaaaaa" and len(played.rows) == 5)
    assert "Robin sells maps." in played.inspection and "Rain." in played.inspection


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_every_flag_is_still_offered(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])

    offered = capsys.readouterr().out.replace(",", " ").split()
    assert set(SURFACE["flags"][command]) <= set(offered)


def test_every_route_setting_and_key_is_still_known():
    tables = (Config, ModelEntry, CacheSettings, Character, Format)
    # These only ever answered that Tapster had no embeddings.
    refusals = {route for route in SURFACE["routes"] if re.match("GET .*(embedding|rerank)", route)}
    routes = {f"{method} {path}" for method, path in route_table()}

    assert set(SURFACE["routes"]) - refusals <= routes
    assert set(SURFACE["settings"]) <= set(NAMES)
    for table in tables:
        assert set(SURFACE["keys"][table.__name__]) <= table.model_fields.keys()


def test_the_python_api_is_at_both_addresses_and_the_package_alone_loads_none_of_it():
    script = """
import sys, tapster
assert "tapster.proxy" not in sys.modules
from tapster import Model, RequestError, TapsterError, open_model
from tapster.proxy import api
assert (Model, RequestError, TapsterError, open_model) == (api.Model, api.RequestError, api.TapsterError, api.open_model)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
