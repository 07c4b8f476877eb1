"""Forms of card that are sound but that Tapster does not read, and what to do with each."""

_THROUGH_TAVERN = "Import it into SillyTavern, and export a PNG there"
RISU = "it is in a form of RisuAI's own. Export it there as a V2 or V3 card, or a lorebook as JSON"
_BY_SUFFIX = {
    **dict.fromkeys((".yaml", ".yml"), f"YAML cards are not read. {_THROUGH_TAVERN}"),
    **dict.fromkeys((".risum", ".risup", ".risupreset"), RISU),
    **dict.fromkeys((".7z", ".rar", ".gz", ".tar"), "only zip archives are read. Unpack it first"),
    ".gguf": "it is a model. Put it in a folder that the Models screen lists",
}


def by_suffix(suffix: str) -> str | None:
    return _BY_SUFFIX.get(suffix.lower())


def by_start(raw: bytes) -> str | None:
    if raw.startswith(b"\xff\xd8") or raw[8:12] in (b"WEBP", b"avif") or raw.startswith(b"GIF8"):
        return (
            "it is a picture, but no PNG. If it was offered as a card, download the PNG or the "
            "JSON instead. A card inside a WebP, as TavernAI made them, is not read"
        )
    return None


def by_png(raw: bytes) -> str:
    if b"ASCII" in raw[:4096] or b"eXIf" in raw:
        return (
            "the PNG holds no card in the usual place. If it comes from Backyard AI, export the "
            "character there as a .byaf file"
        )
    return (
        "the PNG holds no card. It may be a plain picture, or a copy that a site made without the "
        "card. Use the site's download button, or take the JSON"
    )
