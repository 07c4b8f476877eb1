from html.parser import HTMLParser

import pytest

from tapster.webui.prose import as_html
from tests.support.fuzzing import made_of, results


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("*nods*\nthen", "<em>nods</em><br>\nthen"),
        (
            "「a」 b",
            '<span class="speech">「</span><span class="speech">a</span><span class="speech">」</span> b',
        ),
        ('"*no*', '<span class="speech">"</span><em><span class="speech">no</span></em>'),
        ('`"x"`', '<code>"x"</code>'),
        ("    <b>indented</b>", "&lt;b&gt;indented&lt;/b&gt;"),
        ("[OOC]: aside", "[OOC]: aside"),
    ],
)
def test_role_play_markdown(text, html):
    assert as_html(text) == f"<p>{html}</p>\n"


def test_no_text_becomes_anything_that_acts_or_loads():
    seen = set()

    class Collector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            seen.update([tag, *(name for name, _ in attributes)])
            assert dict(attributes).get("href", "http:").startswith("http:")

    pieces = [
        "<img src=x>",
        "<script>",
        '<a hx-get="/">',
        "![a](http://a.example/b)",
        "[a](javascript:b)",
        "[a](",
        ")",
        '"',
        "*",
        "`",
        "\n",
        "\n\n",
        "```\n",
        "<http://a.example>",
        "&lt;",
        "> ",
        "- ",
        "JaVaScRiPt:",
        ' "onclick="',
        "<!--",
    ]
    results(made_of(pieces, 12, 12), lambda text: Collector().feed(as_html(text)), 1500)

    assert {"a", "em", "span"} <= seen
    assert seen <= {
        *["p", "br", "hr", "em", "strong", "code", "pre", "blockquote", "ul", "li", "a", "span"],
        "href",
        "rel",
        "class",
    }


def test_folds_tables_and_pictures_render_and_other_tags_stay_text():
    text = "<details>\n<summary>Map</summary>\n<b>x</b> ![map](https://a.example/m)\n</details>"

    html = as_html(f"{text}\n\n`<details>`\n\n|a|\n|-|\n|b|\n\n<details onclick=x>")

    assert (
        "<details><summary>Map</summary>&lt;b&gt;x" in html
        and "map (picture)</a></details>" in html
    )
    assert html.count("<details") == 1 and "<td>b</td>" in html and "<img" not in html
    assert "<details" not in as_html("<details>" * 1000)
