import os
import shutil
import threading
import weakref
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.cache.disk import disk_file
from tapster.native.cache.disk.file_names import clear_folder, folder_size
from tests.support.chats import NOISE, chat, distance_from_cold, turn, words
from tests.support.fuzzing import (
    tries,
)

# The tiny model's cells take half a KiB each, so this holds two chats of 1,500 tokens.
TWO_CHATS_MIB = 1.7


def stored(rig, folder, kind="llama", **settings):
    engine = rig(kind, folder=folder, **settings)
    engine.complete(chat("a", 10))
    engine.write_to_disk()
    engine.close()


def test_chats_go_from_the_pool_to_ram_to_disk_and_come_back(rig, tmp_path):
    engine, cold = rig(cache={"ram_mib": TWO_CHATS_MIB}, folder=tmp_path), rig()
    for name in "abcde":
        engine.complete(chat(name, 15))
        assert engine.cache.store.ram_used <= TWO_CHATS_MIB * 2**20

    for name in "abcde":
        reply = engine.complete(chat(name, 16))
        assert reply.usage.exact_tokens == 1500
        assert distance_from_cold(reply, cold) < NOISE
    assert list(tmp_path.glob("*.kv"))


def test_a_dropped_chat_is_freed_although_its_reply_is_still_held(rig):
    engine = rig(cache={"ram_mib": TWO_CHATS_MIB})
    reply = engine.complete(chat("a", 15))
    engine.save()
    block = weakref.ref(engine.cache.store.entries[0].extents[-1].block)

    for name in "bcde":
        engine.complete(chat(name, 15))

    assert reply.done and block() is None


def test_with_no_ram_and_no_disk_chats_that_fit_stay_in_the_pool(rig):
    engine = rig(cache={"ram_mib": 0})
    for name in "abc":
        engine.complete(chat(name, 5))

    assert [engine.complete(chat(name, 6)).usage.exact_tokens for name in "abc"] == [500] * 3
    assert engine.cache.store.ram_used == 0


def test_a_summary_request_does_not_cost_the_chat_its_cache(rig):
    engine = rig()
    engine.complete(turn("card", 300) + chat("a", 14))
    summary = engine.complete(turn("summarise", 80) + chat("a", 14) + words("now", 20), 20)
    engine.heal()

    reply = engine.complete(turn("card", 300) + chat("a", 15))

    assert summary.usage.moved_tokens > 1300
    assert (reply.usage.exact_tokens, reply.usage.evaluated_tokens) == (1700, 100)


@pytest.mark.parametrize("ram_mib", [0, TWO_CHATS_MIB])
def test_a_running_chat_is_not_written_every_turn(rig, tmp_path, ram_mib):
    engine = rig(cache={"ram_mib": ram_mib}, folder=tmp_path)

    for first in range(12):
        reply = engine.complete(turn("card", 200) + chat("a", 13, first) + turn("cue", 2)[:1])
        engine.heal()

    assert reply.usage.moved_tokens > 1100
    assert not engine.cache.store.disk.entries


def test_versions_of_a_chat_share_their_blocks(rig):
    engine = rig()
    engine.complete(chat("a", 15))
    engine.save()
    one = engine.cache.store.ram_used

    for _ in range(10):
        engine.complete(chat("a", 15), 20)
    engine.save()

    assert len(engine.cache.store.entries) > 5
    assert engine.cache.store.ram_used < 1.2 * one


@pytest.mark.parametrize("kind", ["llama", "hybrid", "sliding-window", "recurrent", "m-rope"])
def test_a_chat_survives_a_restart(rig, tmp_path, kind):
    stored(rig, tmp_path, kind)

    reply = rig(kind, folder=tmp_path, parallel=2).complete(chat("a", 8) + chat("b", 1))

    assert reply.usage.exact_tokens >= 800
    assert distance_from_cold(reply, rig(kind)) < NOISE


def test_a_chat_on_disk_splices_and_stays_marked_as_spliced(rig, tmp_path):
    stored(rig, tmp_path)
    engine = rig(folder=tmp_path)
    spliced = engine.complete(chat("a", 10, first=1))
    engine.write_to_disk()
    engine.close()

    exact = rig(folder=tmp_path).complete(chat("a", 10, first=1), cache_mode="exact")

    assert spliced.usage.moved_tokens > 850
    assert distance_from_cold(exact, rig()) < NOISE


@pytest.mark.parametrize(
    "settings", [{"layers": 1}, {"cache_type_k": "q8_0"}, {"rope_freq_base": 500}]
)
def test_another_model_or_setting_reads_nothing_and_deletes_nothing(rig, tmp_path, settings):
    stored(rig, tmp_path)

    assert rig(folder=tmp_path, **settings).complete(chat("a", 10)).usage.cached_tokens == 0
    assert rig(folder=tmp_path).complete(chat("a", 10)).usage.evaluated_tokens == 1


def test_another_owner_reads_nothing(rig, tmp_path):
    stored(rig, tmp_path)

    assert rig(folder=tmp_path).complete(chat("a", 10), owner="x").usage.cached_tokens == 0


@pytest.mark.parametrize("is_cut", [False, True])
@tries(9)
@given(drawn=st.data())
def test_a_damaged_file_is_never_misread(rig, tmp_path_factory, is_cut, drawn):
    stored(rig, folder := tmp_path_factory.mktemp("cache"))
    files = sorted(folder.iterdir(), key=lambda file: (file.suffix, file.stat().st_size))
    path = drawn.draw(st.sampled_from(range(len(files))).map(files.__getitem__))
    data = bytearray(path.read_bytes())
    # In the header, anywhere, or at the end.
    place = drawn.draw(st.integers(0, 300) | st.integers(0, len(data) - 1) | st.integers(-300, -1))
    if is_cut:
        del data[place:]
    else:
        data[place] ^= 1 << drawn.draw(st.integers(0, 7))
    path.write_bytes(data)

    reply = rig(folder=folder).complete(chat("a", 10), 3)

    assert distance_from_cold(reply, rig()) < NOISE
    assert (reply.usage.cached_tokens, list(folder.iterdir())) == (0, [])


def test_a_folder_that_vanishes_costs_only_the_cache(rig, tmp_path, caplog):
    stored(rig, tmp_path / "cache")
    engine = rig(folder=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")

    reply = engine.complete(chat("a", 10))
    engine.write_to_disk()
    engine.close()

    assert reply.usage.evaluated_tokens == 1000
    assert "is unreadable" in caplog.text and "was not written" in caplog.text


def test_the_disk_keeps_to_its_budget_and_the_latest_chats(rig, tmp_path):
    engine = rig(cache={"disk_mib": TWO_CHATS_MIB}, folder=tmp_path)
    for name in "abcd":
        engine.complete(chat(name, 15))
    engine.write_to_disk()
    engine.close()

    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= TWO_CHATS_MIB * 2**20
    assert rig(folder=tmp_path).complete(chat("d", 15)).usage.evaluated_tokens == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows guards the user's folder with its own lists")
def test_only_the_owner_can_read_the_files(rig, tmp_path):
    stored(rig, tmp_path / "cache")

    folder, *files = (path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*")))
    assert (folder, set(files)) == (0o700, {0o600})


def test_the_disk_can_be_switched_off_and_cleared(rig, tmp_path):
    stored(rig, tmp_path, cache={"disk_mib": 0})
    assert not list(tmp_path.iterdir())
    stored(rig, tmp_path)
    (tmp_path / "notes.txt").touch()

    assert folder_size(tmp_path) > 500_000
    clear_folder(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_disk_cache_outlasts_what_changes_no_cell_but_not_other_weights(
    rig, tiny_model, tmp_path
):
    model = Path(shutil.copy(tiny_model(), tmp_path / "m.gguf"))

    def cached(**settings):
        engine = rig(model, folder=tmp_path / "cache", threads=1, **settings)
        reply = engine.complete(chat("a", 10))
        engine.write_to_disk()
        engine.close()
        return reply.usage.cached_tokens

    assert not cached(mmap=False)
    model.chmod(0o600)
    assert cached(mmap=False, speculate="off", draft_max=3)
    times, data = model.stat(), model.read_bytes()
    model.write_bytes(data[:-50_000] + bytes(50_000))
    os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not cached(mmap=False)


def test_no_request_waits_for_a_slow_disk(rig, tmp_path, monkeypatch):
    is_free, write = threading.Event(), disk_file.write
    monkeypatch.setattr(disk_file, "write", lambda *file: is_free.wait(30) and write(*file))
    engine = rig(cache={"ram_mib": 0}, folder=tmp_path)
    for name in "abc":
        engine.complete(chat(name, 15), owner=name)

    back = engine.complete(chat("a", 16), 3, owner="a")
    engine.forget("b")
    was_stuck = not list(tmp_path.iterdir())
    is_free.set()
    engine.close()

    assert was_stuck and back.usage.exact_tokens == 1500
    assert distance_from_cold(back, rig()) < NOISE
    restarted = rig(folder=tmp_path)
    cached = [restarted.complete(chat(name, 15), owner=name).usage.cached_tokens for name in "bc"]
    assert cached == [0, 1499]
