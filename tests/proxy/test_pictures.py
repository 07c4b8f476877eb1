"""Pictures on every API, with a tiny model whose answer depends on each pixel."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from tapster.native.errors import RequestError, StartupError
from tapster.native.pictures import MOST_PICTURE_BYTES, read_picture
from tapster.proxy.api import open_model
from tests.support.fuzzing import refused_or, results, with_wrong_bytes
from tests.support.server import tapster
from tests.support.tiny_projector import data_url, image_part, noise, saved, write_tiny_projector

pytestmark = pytest.mark.slow

PICTURE, OTHER = noise(0), noise(1)
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
TEXT = {"type": "text", "text": "What is it?"}
# The picture's 64 tokens, and the markup around them in this model's bytes.
PICTURE_TOKENS = 64 + len("<|vision_start|><|vision_end|>")


def bare(data):
    return base64.b64encode(data).decode()


def asking(*parts):
    return [{"role": "user", "content": [*parts, TEXT]}]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    (folder / "tiny-Q4_K_M.gguf").write_bytes(tiny_model().read_bytes())
    write_tiny_projector(folder / "mmproj-F16.gguf")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ("-m", folder / "tiny-Q4_K_M.gguf", "-c", 512, "-t", 1, "--image-max-tokens", 256)
    with tapster(folder / "data", *flags) as running:
        yield running
    assert "Traceback" not in running.log


def chat(server, messages, **fields):
    return server.post("/v1/chat/completions", messages=messages, **GREEDY | fields)


def said(server, messages):
    return chat(server, messages)["choices"][0]["message"]["content"]


def test_every_api_shows_the_model_the_same_picture(server):
    source = {"type": "base64", "media_type": "image/png", "data": bare(PICTURE)}
    item = {"type": "input_image", "image_url": data_url(PICTURE)}
    marked = "<|im_start|>user\n<__media__>What is it?<|im_end|>\n<|im_start|>assistant\n"
    wrapped = base64.encodebytes(PICTURE).decode().replace("\n", "\r\n").rstrip("=\r\n")
    texts = {
        said(server, asking(image_part(PICTURE))),
        said(
            server, asking({"type": "image_url", "image_url": f" DATA:image/jpg;BASE64,{wrapped}"})
        ),
        said(server, [{"role": "user", "content": TEXT["text"], "images": [bare(PICTURE)]}]),
        server.post("/v1/messages", messages=asking({"type": "image", "source": source}), **GREEDY)[
            "content"
        ][0]["text"],
        server.post("/v1/responses", input=asking(item), **GREEDY)["output"][0]["content"][0][
            "text"
        ],
        server.post(
            "/completion",
            prompt={"prompt_string": marked, "multimodal_data": [bare(PICTURE)]},
            **GREEDY,
        )["content"],
    }

    assert len(texts) == 1
    assert said(server, asking(image_part(OTHER))) not in texts
    assert server.client.get("/props").json()["modalities"]["vision"] is True
    assert server.client.get("/api/extra/version").json()["vision"] is True


def test_kobolds_images_stand_ahead_of_the_prompt_and_outlast_a_cut(server):
    answer = server.post(
        "/api/v1/generate", prompt="word " * 200, memory="Lore.", images=[bare(PICTURE)], **GREEDY
    )
    prompt = server.client.get("/tapster/last-prompt").text

    assert answer["truncated"] and "<|vision_start|>[picture]<|vision_end|>Lore." in prompt


def test_a_picture_counts_as_its_tokens_and_the_oldest_goes_with_its_message(server):
    def count(messages):
        return server.post("/v1/chat/completions/input_tokens", messages=messages)["input_tokens"]

    turns = [
        turn
        for seed in range(6)
        for turn in (*asking(image_part(noise(seed))), {"role": "assistant", "content": "Hm."})
    ]
    answer = chat(server, turns[:-1])

    assert count(asking(image_part(PICTURE))) - count(asking()) == PICTURE_TOKENS
    assert count(turns[:1]) == chat(server, turns[:1])["usage"]["prompt_tokens"]
    assert answer["truncated"] and answer["usage"]["prompt_tokens"] <= 500


def test_a_short_chat_with_large_pictures_is_cut_too(server):
    first, second = (asking(image_part(noise(seed, 128, 128))) for seed in (0, 1))

    assert chat(server, [*first, *second])["truncated"]


def test_a_mark_that_a_user_types_stays_text(server):
    mark = read_picture(PICTURE).mark
    said(server, asking(image_part(PICTURE)))
    said(server, [{"role": "user", "content": f"{mark} [#99999x99999-{'1' * 39}#]"}])

    assert mark in server.client.get("/tapster/last-prompt").text


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("file:picture.png", "sent inline"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        (data_url(b"<svg/>"), "must be a PNG, JPEG"),
        (data_url(saved(Image.new("RGB", (8, 8)), "TIFF")), "must be a PNG, JPEG"),
        (data_url(PICTURE[:200]), "damaged"),
        (data_url(saved(Image.new("1", (8000, 8000)))), "50 megapixels"),
        (data_url(saved(Image.new("1", (20000, 1)))), "16384 pixels a side"),
        (7, "must be text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_picture_is_refused_with_the_cause(server, url, cause):
    part = {"type": "image_url", "image_url": {"url": url}}
    refused = server.client.post("/v1/chat/completions", json={"messages": asking(part)})

    assert refused.status_code == 400 and cause in refused.text


def test_an_address_is_never_fetched(server):
    address = f"{server.url}/health"
    for path, part in [
        ("/v1/chat/completions", {"type": "image_url", "image_url": {"url": address}}),
        ("/v1/messages", {"type": "image", "source": {"type": "url", "url": address}}),
    ]:
        refused = server.client.post(path, json={"messages": asking(part)})
        assert refused.status_code == 400 and "fetches no address" in refused.text


def test_bytes_and_counts_have_limits_and_pictures_have_room_beside_the_text(server):
    def status(*pictures):
        answer = server.client.post(
            "/v1/chat/completions", json={"messages": asking(*map(image_part, pictures)), **GREEDY}
        )
        return answer.status_code, answer.text

    assert status(PICTURE.ljust(MOST_PICTURE_BYTES, b"x"))[0] == 200
    assert "limit of 40 MiB" in status(PICTURE.ljust(MOST_PICTURE_BYTES + 1, b"x"))[1]
    assert "at most 64 pictures" in status(*[PICTURE] * 65)[1]


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (4000, 2), (3000, 2000)])
def test_a_picture_of_any_shape_gets_an_answer_or_a_reason(server, size):
    body = {"messages": asking(image_part(saved(Image.new("L", size, 99)))), **GREEDY}

    assert server.client.post("/v1/chat/completions", json=body).status_code in (200, 400)
    assert "The engine stopped" not in server.log


def test_files_as_cameras_and_editors_save_them_give_the_picture_that_people_see():
    upright = Image.open(io.BytesIO(noise(0, 64, 32)))
    turned = Image.Exif()
    turned[0x0112] = 6
    clear = upright.convert("RGBA")
    clear.putalpha(0)
    deep = Image.fromarray(np.full((32, 64), 0x8000, np.uint16))
    for data, seen in [
        (saved(upright.rotate(90, expand=True), "WEBP", lossless=True, exif=turned), upright),
        (saved(upright, "BMP"), upright),
        (saved(upright.quantize(), "GIF"), upright.quantize().convert("RGB")),
        (saved(clear), Image.new("RGB", (64, 32), "white")),
        (saved(deep), Image.new("RGB", (64, 32), (128, 128, 128))),
        (
            saved(Image.new("CMYK", (32, 64)), "JPEG", exif=turned),
            Image.new("RGB", (64, 32), "white"),
        ),
    ]:
        picture = read_picture(data)
        assert (picture.width, picture.height) == picture.pixels().size == (64, 32)
        assert picture.pixels().tobytes() == seen.tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_is_read_at_its_stated_size_or_refused(form):
    turned = Image.Exif()
    turned[0x0112] = 8
    whole = saved(Image.open(io.BytesIO(noise(0, 16, 8))), form, exif=turned)

    def read(data):
        picture = read_picture(data)
        assert picture.pixels().size == (picture.width, picture.height)

    assert results(with_wrong_bytes(whole, 2, within=200), refused_or(read, ValueError))["refused"]


def test_python_relays_a_picture_to_another_server(server, tmp_path):
    messages = asking(image_part(PICTURE))
    with open_model(backend=server.url, data_dir=tmp_path, chat_format="chatml") as front:
        answer = front.create_chat_completion(messages, **GREEDY)
        with pytest.raises(RequestError, match="only in a chat"):
            front.create_completion("Look", images=[bare(PICTURE)])

    assert answer["choices"][0]["message"]["content"] == said(server, messages)


def test_a_projector_that_does_not_fit_stops_start_up_only_if_it_was_named(folder, tmp_path):
    model, wrong = tmp_path / "tiny.gguf", tmp_path / "mmproj-tiny.gguf"
    for path in (model, wrong):
        path.write_bytes((folder / "tiny-Q4_K_M.gguf").read_bytes())
    settings = {"data_dir": tmp_path, "ctx_size": 256, "threads": 1}

    with pytest.raises(StartupError, match="mmproj file of this very model"):
        open_model(model, mmproj=str(wrong), **settings)
    with (
        open_model(model, **settings) as blind,
        pytest.raises(RequestError, match="without a projector"),
    ):
        blind.create_chat_completion(asking(image_part(PICTURE)))
