"""Moves in from SillyTavern's folder for a user. Nothing here is replaced, and no key is read."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from tapster.native.errors import RequestError
from tapster.presets.files import carried_books
from tapster.presets.files.cards import as_current_card, read_card
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import explain
from tapster.presets.files.lenient import folded
from tapster.presets.importing.importer import Importer
from tapster.presets.importing.outcome import counted
from tapster.presets.settings.forms import Json
from tapster.webui.chats.importing import Arrival, ChatIsStored, import_chat
from tapster.webui.chats.persona_file import merge_personas, read_personas
from tapster.webui.chats.records import Chat, Member
from tapster.webui.chats.store import ChatStore
from tapster.webui.moving.reports import Tally
from tapster.webui.moving.trees import Tree, below

_TELLTALE = re.compile(r"(.*/|)(?:characters/[^/]+\.png|groups/[^/]+\.json|worlds/[^/]+\.json)")
_FILE_FOLDERS = (
    *("worlds", "TextGen Settings", "KoboldAI Settings", "OpenAI Settings"),
    *("instruct", "context", "sysprompt", "reasoning"),
)
# SillyTavern makes these again by itself.
_DISPOSABLE = ("thumbnails", "vectors", "content.log", "stats.json", "image-metadata.json")
_LIST_ORDER = 1


def user_folder(tree: Tree) -> Tree | None:
    """The part of the tree that is one."""
    roots = {found[1] for place in tree if (found := _TELLTALE.fullmatch(place))}
    for root in sorted(roots, key=lambda root: ("default-user" not in root, len(root), root)):
        inner = below(tree, root.removesuffix("/"))
        if "settings.json" in inner or any(p.startswith(("chats/", "group chats/")) for p in inner):
            return inner
    return None


def _table(value: Any, *keys: str) -> Json:
    for key in keys:
        value = _table(value).get(key)
    return value if isinstance(value, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class TavernImport:
    def __init__(self, tree: Tree, importer: Importer, store: ChatStore) -> None:
        self._tree, self._importer, self._store = tree, importer, store
        self._unread, self.tally = set(tree), Tally()
        self._settings = self._document("settings.json")
        self._lore = _table(self._settings, "world_info_settings", "world_info")

    @contextmanager
    def _reading(self, place: str) -> Iterator[None]:
        """One bad file does not stop the others."""
        self._unread.discard(place)
        try:
            yield
        except ChatIsStored:
            self.tally.present += 1
        except (OSError, ValueError, RecursionError, RequestError) as error:
            cause = error.cause if isinstance(error, BadFile) else explain(error)
            self.tally.details.append(f"{place} was left out: {cause.rstrip('.')}.")

    def _bytes(self, place: str) -> bytes | None:
        if place in self._tree:
            with self._reading(place):
                return self._tree[place].read()
        return None

    def _document(self, place: str) -> Json:
        if raw := self._bytes(place):
            with self._reading(place):
                return _table(json.loads(raw))
        return {}

    def _places(self, folder: str, suffix: str, depth: int = 1) -> list[str]:
        inner = (p for p in below(self._tree, folder) if p.count("/") == depth - 1)
        return [f"{folder}/{place}" for place in inner if place.lower().endswith(suffix)]

    def run(self) -> None:
        for folder in _FILE_FOLDERS:
            for place in self._places(folder, ".json"):
                self._take(place)
        for place in self._places("characters", ".png"):
            self._take(place)
        self._importer.finish()
        self._take_personas()
        self._take_chats()
        self._take_groups()
        self._name_the_rest()

    def _take(self, place: str) -> None:
        path = Path(PurePosixPath(place).name)
        with self._reading(place):
            complete = partial(self._completed, avatar=path.name)
            imported = self._importer.take(self._tree[place].as_file(), path, complete=complete)
            kinds = [written.partition("/")[0] for written in imported.files]
            self.tally.stored.update(kind for kind in kinds if kind != "cards")
            self.tally.present += not kinds
            if kinds and imported.no_effect:
                self.tally.details.append(
                    f"{place}: no effect here: {', '.join(imported.no_effect)}."
                )

    def _completed(self, card: Json, avatar: str) -> Json:
        """With its tags, and with the lorebook that it only names.

        An attached book would also enter SillyTavern's requests, which have it already.
        """
        card, ids = as_current_card(card), _listed(_table(self._settings, "tag_map").get(avatar))
        tags = [_table(tag) for tag in _listed(self._settings.get("tags"))]
        read = read_card(card)
        if names := [str(tag.get("name")) for tag in tags if tag.get("id") in ids]:
            card["data"]["tags"] = list(dict.fromkeys([*read.tags, *names]))
        world = folded(card["data"].get("extensions")).get("world")
        if world and not read.lore and (book := self._document(f"worlds/{world}.json")):
            with suppress(ValueError):
                carried_books.put_in(card, {"": book})
        return card

    def _take_personas(self) -> None:
        user, usual = _table(self._settings, "power_user"), self._settings.get("user_avatar")
        document = user | {"default_persona": user.get("default_persona") or usual}
        personas = read_personas(document, lambda avatar: self._bytes(f"User Avatars/{avatar}"))
        ids, added = merge_personas(self._store.personas, personas.values())
        self._importer.companions.personas |= {a: ids[p.id] for a, p in personas.items()}
        self.tally.stored["personas"] += added
        self.tally.present += len(personas) - added

    def _books(self, avatars: list[str]) -> tuple[str, ...]:
        """Those that are on for every chat, and a character's further ones."""
        stems = [PurePosixPath(avatar).stem for avatar in avatars]
        links = (_table(link) for link in _listed(self._lore.get("charLore")))
        own = (
            b
            for link in links
            if link.get("name") in stems
            for b in _listed(link.get("extraBooks"))
        )
        return tuple(map(str, (*_listed(self._lore.get("globalSelect")), *own)))

    def _take_chat(self, place: str, avatars: list[str], host: str, group: Chat | None) -> None:
        with self._reading(place):
            entry, importer = self._tree[place], self._importer
            arrival = Arrival(
                PurePosixPath(place).name,
                entry.read(),
                host,
                group,
                self._books(avatars),
                entry.changed,
                self._picture,
            )
            _, report = import_chat(self._store, importer.library, arrival, importer.companions)
            self.tally.stored["chats"] += 1
            if remark := report.partition(". ")[2]:
                self.tally.details.append(f"{place}: {remark}")

    def _picture(self, url: str) -> bytes | None:
        place = unquote(url).lstrip("/")
        return self._bytes(place) if place.startswith("user/images/") else None

    def _take_chats(self) -> None:
        for place in self._places("chats", ".jsonl", depth=2):
            avatar = f"{place.split('/')[1]}.png"
            host = self._importer.companions.characters.get(avatar, "")
            self._take_chat(place, [avatar], host, None)

    def _take_groups(self) -> None:
        for group in map(self._document, self._places("groups", ".json")):
            avatars, muted = (
                list(map(str, _listed(group.get(key)))) for key in ("members", "disabled_members")
            )
            chat = Chat(
                title=str(group.get("name") or "Group"),
                members=tuple(Member(a, PurePosixPath(a).stem, a in muted) for a in avatars),
                turn_order="all" if group.get("activation_strategy") == _LIST_ORDER else "one",
            )
            places = [f"group chats/{name}.jsonl" for name in _listed(group.get("chats"))]
            if not (places := [place for place in places if place in self._tree]):
                self.tally.details.append(f"The group {chat.title} was left out: it has no chat.")
            for number, place in enumerate(places, 1):
                title = f"{chat.title} ({number})" if number > 1 else chat.title
                self._take_chat(place, avatars, "", replace(chat, title=title))
        for place in self._places("group chats", ".jsonl"):
            if place in self._unread:
                self._take_chat(place, [], "", None)

    def _name_the_rest(self) -> None:
        rest = Counter(place.partition("/")[0] for place in self._unread)
        names = [
            name if name in self._tree else f"{name} ({counted(count, 'file')})"
            for name, count in sorted(rest.items())
            if name not in _DISPOSABLE
        ]
        if self._lore.get("globalSelect") or self._lore.get("charLore"):
            self.tally.details.insert(
                0,
                "Lorebooks that were on for all chats, or added to a character, are on in the "
                "imported chats. For a new chat, tick them in its Settings.",
            )
        names += ["the settings of SillyTavern and its extensions"] * bool(self._settings)
        self.tally.details[:0] = [
            f"Left out, as Tapster has no use for them: {', '.join(names)}."
        ] * bool(names)
