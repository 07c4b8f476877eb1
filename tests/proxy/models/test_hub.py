import hashlib
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from tapster.native.errors import StartupError
from tapster.proxy.config import ModelEntry
from tapster.proxy.models.files.locate import locate_model
from tapster.proxy.models.files.projectors import locate_projector
from tests.proxy.models.test_convert import tokenizer_json, write_checkpoint
from tests.support.server import tapster
from tests.support.stand_in_hub import StandInHub
from tests.support.waiting import until

PARTS = [f"Q8_0/m-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
FILES = ["m-Q2_K.gguf", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "m[1]-Q6_K.gguf", *PARTS]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = StandInHub()
    hub.repos["owner/m-GGUF"] = {name: b"GGUF" + name.encode() for name in FILES}
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("tapster.proxy.download.PAUSES", (0,))
    yield hub
    hub.stop()


def publish_checkpoint(hub, folder, **changes):
    write_checkpoint(folder, shards=2, **changes)
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.repos["owner/Tiny"] = files | {"consolidated.safetensors": b"x", "README.md": b"y"}
    return sorted(files)


@pytest.mark.parametrize(
    ("quant", "files"), [("", ["m-Q4_K_M.gguf"]), (":q6_k", ["m[1]-Q6_K.gguf"]), (":Q8_0", PARTS)]
)
def test_only_the_chosen_quant_is_downloaded_and_only_once(hub, tmp_path, quant, files):
    found = locate_model(f"owner/m-GGUF{quant}", tmp_path)

    assert sorted(hub.downloads) == files
    assert found.path.as_posix().endswith(files[0])
    assert found.path.read_bytes() == hub.repos["owner/m-GGUF"][files[0]]

    hub.requests.clear()
    assert locate_model(f"owner/m-GGUF{quant}", tmp_path) == found
    assert hub.requests == []


def test_a_download_shows_its_progress(hub, tmp_path):
    hub.repos["owner/m-GGUF"]["m-Q4_K_M.gguf"] = b"GGUF".ljust(3_000_000)
    script = (
        "import pathlib, sys\n"
        "from tapster.proxy.models.files.locate import locate_model\n"
        "sys.stderr.isatty = lambda: True\n"
        "locate_model('owner/m-GGUF', pathlib.Path())"
    )
    env = os.environ | hub.environment(tmp_path) | {"HF_HUB_DISABLE_PROGRESS_BARS": "0"}

    result = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, check=True
    )

    assert b"100%" in result.stderr
    assert b"3.00M" in result.stderr


def test_a_downloaded_quant_does_not_become_the_default(hub, tmp_path):
    locate_model("owner/m-GGUF:Q2_K", tmp_path)

    assert locate_model("owner/m-GGUF", tmp_path).name == "m-Q4_K_M"


def test_old_and_new_downloads_start_offline_after_the_repo_changed(hub, tmp_path):
    old = locate_model("owner/m-GGUF:Q2_K", tmp_path)
    hub.repos["owner/m-GGUF"]["m-Q5_0.gguf"] = b"GGUF new"
    new = locate_model("owner/m-GGUF:Q5_0", tmp_path)
    hub.requests.clear()

    assert locate_model("owner/m-GGUF:Q2_K", tmp_path) == old
    assert locate_model("owner/m-GGUF:Q5_0", tmp_path) == new
    assert hub.requests == []


def test_a_file_that_another_program_fetched_is_used(hub, tmp_path):
    path = hf_hub_download("owner/m-GGUF", "m-Q2_K.gguf")
    if sys.platform == "win32" and not os.path.exists(path):
        pytest.skip("Wine reports that it has made the library's link, and makes none")
    hub.requests.clear()

    assert str(locate_model("owner/m-GGUF:Q2_K", tmp_path).path) == path
    assert hub.requests == []


def test_a_download_that_is_cut_short_gives_a_remedy_and_is_not_taken_for_the_model(hub, tmp_path):
    hub.cut_at["m-Q2_K.gguf"] = 6
    with pytest.raises(StartupError, match="Check your connection"):
        locate_model("owner/m-GGUF:Q2_K", tmp_path)
    hub.cut_at.clear()

    found = locate_model("owner/m-GGUF:Q2_K", tmp_path)

    assert found.path.read_bytes() == hub.repos["owner/m-GGUF"]["m-Q2_K.gguf"]
    assert hub.starts == [0, 6, 6] and not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("change", ["replaced on the hub", "spoilt on the disk"])
def test_a_part_that_no_longer_belongs_to_the_file_is_dropped(hub, tmp_path, change):
    hub.cut_at["m-Q2_K.gguf"] = 6
    with pytest.raises(StartupError):
        locate_model("owner/m-GGUF:Q2_K", tmp_path)
    hub.cut_at.clear()
    if change == "replaced on the hub":
        hub.repos["owner/m-GGUF"]["m-Q2_K.gguf"] = b"GGUF, but other weights"
    else:
        next(tmp_path.rglob("*.partial")).write_bytes(bytes(6))

    found = locate_model("owner/m-GGUF:Q2_K", tmp_path)

    assert found.path.read_bytes() == hub.repos["owner/m-GGUF"]["m-Q2_K.gguf"]
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
def test_ctrl_c_keeps_what_came_and_the_next_start_goes_on_from_there(hub, tmp_path, tiny_model):
    hub.repos["owner/m-GGUF"] = {"m.gguf": tiny_model().read_bytes()}
    hub.stall_at["m.gguf"], flags = 2**19, (tmp_path / "data", "owner/m-GGUF", "-t", 1)
    first = tapster(*flags, env=hub.environment(tmp_path))
    until(lambda: sum(file.stat().st_size for file in tmp_path.rglob("*.partial")) > 2**18)
    assert first.stop() == 0 and "Traceback" not in first.log
    hub.stall_at.clear()

    with tapster(*flags, env=hub.environment(tmp_path)) as second:
        assert second.post("/completion", prompt="Hi", n_predict=1)["stop"]

    assert len(hub.starts) == 2 and hub.starts[1] > 2**18 and not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("has_links", [True, False])
def test_a_mirror_needs_no_route_for_trees_and_other_programs_find_the_file(
    hub, tmp_path, monkeypatch, has_links
):
    hub.has_tree_route = False
    if not has_links:
        monkeypatch.setattr("pathlib.Path.symlink_to", Mock(side_effect=OSError))

    found = locate_model("owner/m-GGUF", tmp_path)

    assert hf_hub_download("owner/m-GGUF", "m-Q4_K_M.gguf", local_files_only=True) == str(
        found.path
    )
    assert scan_cache_dir(tmp_path / "cache").size_on_disk == len(found.path.read_bytes())


def test_what_the_hubs_own_library_left_half_done_is_cleared_away(hub, tmp_path):
    etag = hashlib.sha1(hub.repos["owner/m-GGUF"]["m-Q4_K_M.gguf"]).hexdigest()
    left = tmp_path / f"cache/models--owner--m-GGUF/blobs/{etag}.1a2b3c4d.incomplete"
    left.parent.mkdir(parents=True)
    left.write_bytes(b"GG")

    locate_model("owner/m-GGUF", tmp_path)

    assert not left.exists()


def test_a_name_from_the_hub_cannot_leave_the_cache(hub, tmp_path):
    hub.repos["owner/m-GGUF"] = {"../../../../m.gguf": b"GGUF"}

    with pytest.raises(StartupError, match="has no GGUF"):
        locate_model("owner/m-GGUF", tmp_path)


def test_a_slip_in_a_local_name_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    (tmp_path / "owner/model.gguf").touch()

    with pytest.raises(StartupError, match=r"has no model\.guf\. The nearest is model\.gguf"):
        locate_model("owner/model.guf", tmp_path)
    assert hub.requests == []
    assert locate_model("owner/m-GGUF:Q4_K_M", tmp_path) == locate_model("owner/m-GGUF", tmp_path)


def test_an_interrupted_split_download_is_finished(hub, tmp_path):
    hf_hub_download("owner/m-GGUF", PARTS[0])

    locate_model("owner/m-GGUF:Q8_0", tmp_path)

    assert hub.downloads == PARTS


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/typo", "no such repo.*spelling"),
        ("owner/gated", "gated.*HF_TOKEN"),
        ("owner/m-GGUF:Q4_K", "(?s)has no Q4_K.*owner/m-GGUF:Q4_K_M"),
        ("owner/half", f"lacks {PARTS[1]}"),
        ("owner/pickle", "use a GGUF"),
    ],
)
def test_a_repo_that_cannot_serve_gives_a_remedy(hub, tmp_path, name, message):
    hub.repos["owner/gated"] = {"m.gguf": b"GGUF"}
    hub.gated.add("owner/gated")
    hub.repos["owner/half"] = {PARTS[0]: b"GGUF"}
    hub.repos["owner/pickle"] = {"config.json": b"{}", "pytorch_model.bin": b"x"}

    with pytest.raises(StartupError, match=message):
        locate_model(name, tmp_path)
    assert hub.downloads == []


def test_without_a_network_a_downloaded_model_starts_and_another_gives_a_remedy(hub, tmp_path):
    found = locate_model("owner/m-GGUF", tmp_path)
    hub.stop()

    assert locate_model("owner/m-GGUF", tmp_path) == found
    with pytest.raises(StartupError, match="Check your connection"):
        locate_model("owner/m-GGUF:Q2_K", tmp_path)


def test_a_llama_repo_is_downloaded_and_converted_once(hub, tmp_path):
    files = publish_checkpoint(hub, tmp_path / "source")

    found = locate_model("owner/Tiny", tmp_path / "models")
    written = found.path.stat().st_mtime_ns

    assert (found.name, found.path.parent) == ("Tiny", tmp_path / "models")
    assert found.path.read_bytes().startswith(b"GGUF")
    assert sorted(hub.downloads) == files

    hub.requests.clear()
    assert locate_model("owner/Tiny", tmp_path / "models").path.stat().st_mtime_ns == written
    assert hub.requests == []


@pytest.mark.parametrize(
    ("quant", "changes", "reason"),
    [
        ("", {"architectures": ["Gemma3ForCausalLM"]}, "Gemma3ForCausalLM"),
        ("", {"tokenizer": tokenizer_json("unknown")}, "tokenizer"),
        (":Q4_K_M", {}, "only to Q8_0"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_downloaded(hub, tmp_path, quant, changes, reason):
    publish_checkpoint(hub, tmp_path / "source", **changes)

    with pytest.raises(StartupError, match=f"{reason}.*use a GGUF"):
        locate_model(f"owner/Tiny{quant}", tmp_path / "models")
    assert [file for file in hub.downloads if file.endswith(".safetensors")] == []


def test_a_repos_projector_is_downloaded_once_and_a_failure_leaves_the_model_blind(hub, tmp_path):
    hub.repos["owner/m-GGUF"]["mmproj-F16.gguf"] = b"GGUF"
    model = locate_model("owner/m-GGUF", tmp_path)
    hub.gated.add("owner/m-GGUF")
    assert locate_projector(ModelEntry(), model) is None
    hub.gated.clear()

    assert locate_projector(ModelEntry(mmproj_auto=False), model) is None
    found = locate_projector(ModelEntry(), model)
    assert hub.downloads == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]
    hub.requests.clear()
    assert locate_projector(ModelEntry(), locate_model("owner/m-GGUF", tmp_path)) == found
    assert hub.requests == [] and found.path.name == "mmproj-F16.gguf"
    named = locate_projector(ModelEntry(mmproj="owner/m-GGUF:mmproj-Q4_K_M.gguf"), model)
    assert named.path.read_bytes() == b"GGUFmmproj-Q4_K_M.gguf"
