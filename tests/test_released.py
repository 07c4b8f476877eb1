"""What each release wrote, and what its manual showed, still works.

Each folder in released/ was written by that release: a config, a data folder, the answers that it
gave from them, and a list of the names that programs may rely on. 0.1.0 is commit e77bac6.
"""

import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tapster import Model
from tapster.cli.main import main
from tapster.cli.other_servers.tables import OTHER_FLAGS
from tapster.native.settings import CacheSettings
from tapster.presets.files.schema import Character, Format
from tapster.presets.settings.aliases import NAMES
from tapster.proxy.config import Config, ModelEntry, load_config
from tests.support.routes import route_table
from tests.support.server import ServerProcess, no_downloads
from tests.support.site import OpenChat
from tests.support.waiting import until

RELEASES = Path(__file__).with_name("released")
LATEST = "53b55e5"


def recorded(release, name):
    return json.loads((RELEASES / release / f"{name}.json").read_text("utf-8"))


@pytest.fixture(scope="module", params=["0.1.0", LATEST])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def folder(release, tiny_model, tmp_path_factory):
    copy = shutil.copytree(RELEASES / release, tmp_path_factory.mktemp("release") / "copy")
    shutil.copy(tiny_model(), copy / "tiny.gguf")
    return copy


@pytest.fixture(scope="module")
def server(folder):
    command = [sys.executable, "-m", "tapster", "--config", folder / "config.toml"]
    with ServerProcess([*command, *no_downloads()], folder) as running:
        yield running


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    return set(capsys.readouterr().out.replace(",", " ").split())


def test_every_stored_file_is_usable(folder, capsys):
    assert main(["list", "--config", str(folder / "config.toml")]) == 0

    listed = capsys.readouterr().out
    stems = {path.stem for path in (folder / "data").glob("*/*")}
    assert len(stems) == 7 and stems <= set(listed.split())
    assert "UNUSABLE" not in listed


def test_each_character_gives_the_same_prompt_and_settings(server, release):
    answers, asked = (
        recorded(release, "answers"),
        [{"role": "user", "content": "An otter on the bridge!"}],
    )
    for stem, expected in answers["prompts"].items():
        server.post("/v1/chat/completions", model=f"character/{stem}", messages=asked)
        prompt = server.client.get("/tapster/last-prompt").json()["prompt"]

        answer = server.post("/completion", model=f"character/{stem}", prompt="Hi", seed=1)

        assert prompt == expected
        assert answer["generation_settings"].items() >= answers["settings"][stem].items()


def said(chats):
    """Without the two fields by which releases tell who spoke. The name tells it here."""
    own = ("has_own_name", "tapster_character")
    rows = ([{k: v for k, v in sorted(row.items()) if k not in own} for row in c] for c in chats)
    return sorted(rows, key=str)


def test_chats_open_whole_and_go_on(server, release):
    """They are found by the front page's links, since their addresses may change."""
    front = server.client.get("/").text
    chats = [OpenChat(server, url) for url in {*re.findall(r'href="([^"]*/chats/[^"]*)"', front)}]

    written = recorded(release, "answers")["chats"]
    for row in (row for rows in written for row in rows if row.get("has_own_name")):
        # That release showed a renamed member's new name, and stored the one that is shown now.
        row["name"] = row["name"].replace("Zoë the Lamplighter", "Zoë 猫")
    assert said(chat.rows for chat in chats) == said(written)
    portraits = [
        server.client.get(url).content for url in re.findall(r'<img[^>]* src="([^"]+)"', front)
    ]
    assert portraits and all(len(picture) > 50 for picture in portraits)
    (played,) = (chat for chat in chats if "<small>The crossing<" in chat.page)
    assert "Otters bite." in played.inspection
    played.do("send", text="Take me over.")
    until(lambda: played.rows[-1]["mes"].endswith("a" * 8) and len(played.rows) == 5)
    assert "Robin sells maps." in played.inspection and "Rain." in played.inspection


def test_every_flag_is_still_offered(release, capsys):
    surface = recorded(release, "surface")
    for command, flags in surface["flags"].items():
        assert set(flags) <= help_of(command, capsys)

    taken = {name for name, flag in OTHER_FLAGS.items() if flag.effect != "refused"}
    assert set(surface.get("other_servers_flags", ())) <= taken | help_of("", capsys)


def test_every_route_setting_and_key_is_still_known(release):
    surface, tables = (
        recorded(release, "surface"),
        (Config, ModelEntry, CacheSettings, Character, Format),
    )
    # These only ever answered that Tapster had no embeddings.
    refusals = {route for route in surface["routes"] if re.match("GET .*(embedding|rerank)", route)}
    routes = {f"{method} {path}" for method, path in route_table()}

    assert set(surface["routes"]) - refusals <= routes
    assert set(surface["settings"]) <= set(NAMES)
    for table in tables:
        assert set(surface["keys"][table.__name__]) <= table.model_fields.keys()


def test_every_metric_is_still_served(server):
    served = re.findall(r"(?m)^# TYPE (\w+)", server.client.get("/metrics").text)

    assert set(recorded(LATEST, "surface")["metrics"]) <= set(served)


def test_the_example_config_still_loads():
    assert load_config(RELEASES / LATEST / "config.example.toml", {}).port == 5001


def test_the_python_api_takes_the_same_arguments():
    for name, arguments in recorded(LATEST, "surface")["python"].items():
        assert set(arguments) <= inspect.signature(getattr(Model, name)).parameters.keys()


def test_the_python_api_is_at_both_addresses_and_the_package_alone_loads_none_of_it():
    script = """
import sys, tapster
assert "tapster.proxy" not in sys.modules
from tapster import Model, RequestError, TapsterError, open_model
from tapster.proxy import api
assert (Model, RequestError, TapsterError, open_model) == (api.Model, api.RequestError, api.TapsterError, api.open_model)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
