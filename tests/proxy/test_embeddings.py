"""Embedding and reranking with real weights, against what sentence-transformers gave for them."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import numpy as np
import openai
import pytest

from tapster.cli.flags import read_flags
from tapster.native.errors import StartupError, TapsterError
from tapster.proxy.api import open_model
from tapster.proxy.models.files import bert, hub
from tapster.proxy.models.files.convert import convert_to_gguf
from tapster.proxy.models.files.locate import locate_model
from tests.support.models import MODELS_DIR
from tests.support.other_packages import llama_server_program
from tests.support.server import ServerProcess, tapster
from tests.support.waiting import until

pytestmark = pytest.mark.slow

REFERENCE = json.loads(Path(__file__).with_name("reference_embeddings.json").read_text())
TEXTS, LONG = REFERENCE["texts"], len(REFERENCE["texts"]) - 1
POOLER = ("cls.weight", "cls.bias")
VECTORS = np.array(
    [np.frombuffer(base64.b64decode(row), "<f2") for row in REFERENCE["vectors as float16"]], float
)


@pytest.fixture(scope="module")
def files():
    return {
        name: locate_model(REFERENCE[name], MODELS_DIR).path for name in ("embedder", "reranker")
    }


@pytest.fixture(scope="module")
def server(tiny_model, files, tmp_path_factory):
    flags = ("--embeddingsmodel", files["embedder"], "--reranker-model", files["reranker"])
    with tapster(
        tmp_path_factory.mktemp("data"), "-m", tiny_model(), "-c", 512, "-t", 1, *flags
    ) as running:
        yield running
    assert "Traceback" not in running.log


def vectors_of(answer):
    return np.array([item["embedding"] for item in answer["data"]])


def least_cosine(vectors, reference=VECTORS):
    return (vectors * reference).sum(1).min() / np.linalg.norm(reference, axis=1).max()


def test_embeddings_are_the_reference_implementations(server):
    answer = server.post("/v1/embeddings", input=TEXTS)

    assert least_cosine(vectors_of(answer)) > 0.999
    assert np.linalg.norm(vectors_of(answer), axis=1) == pytest.approx(1, abs=1e-5)
    assert answer["truncated"] == [LONG] and "their ends do not count" in server.log


@pytest.mark.parametrize("query", REFERENCE["scores"])
def test_reranking_gives_the_reference_implementations_order(server, query):
    # The reference takes an empty second text for none at all, and so frames the pair otherwise.
    documents, scores = zip(
        *(p for p in zip(TEXTS, REFERENCE["scores"][query], strict=True) if p[0]), strict=True
    )
    results = server.post("/v1/rerank", query=query, documents=documents)["results"]

    assert [item["index"] for item in results] == np.argsort(scores)[::-1].tolist()
    assert [item["relevance_score"] for item in results] == pytest.approx(
        sorted(scores)[::-1], abs=0.03
    )


def test_every_route_gives_the_same_vectors_in_its_own_shape(server):
    client = openai.OpenAI(
        base_url=server.url, api_key="-", http_client=httpx2.Client(trust_env=False)
    )
    two = TEXTS[:2]
    shapes = [
        # This package asks for base64.
        [item.embedding for item in client.embeddings.create(model="any", input=two).data],
        vectors_of(server.post("/api/extra/embeddings", input=two)),
        [item["embedding"][0] for item in server.post("/embedding", content=two)],
        [server.post("/embeddings", content=text)[0]["embedding"][0] for text in two],
    ]
    short = vectors_of(server.post("/v1/embeddings", input=two, dimensions=64))
    raw = vectors_of(server.post("/v1/embeddings", input=two, embd_normalize=-1))
    by_ids = vectors_of(server.post("/v1/embeddings", input=[[101, 7632, 102]]))

    assert all(least_cosine(np.array(shape), VECTORS[:2]) > 0.999 for shape in shapes)
    assert short == pytest.approx(
        raw[:, :64] / np.linalg.norm(raw[:, :64], axis=1, keepdims=True), abs=1e-5
    )
    assert least_cosine(by_ids, VECTORS[[TEXTS.index("Hi")]]) > 0.999
    assert server.client.get("/api/extra/version").json()["embeddings"] is True


def test_kobolds_route_answers_an_empty_list_with_the_models_name(server):
    empty, full = (server.post("/api/extra/embeddings", input=texts) for texts in ([], ["Hi"]))

    assert (empty["data"], empty["model"]) == ([], full["model"])


def test_a_large_batch_keeps_its_order(server):
    order = [*np.random.default_rng(0).integers(0, LONG, 150).tolist(), LONG]
    answer = server.post("/v1/embeddings", input=[TEXTS[n] for n in order])

    assert least_cosine(vectors_of(answer), VECTORS[order]) > 0.999
    assert answer["truncated"] == [150]


def test_reranking_takes_each_apis_fields(server):
    query = next(iter(REFERENCE["scores"]))
    best = int(np.argmax(REFERENCE["scores"][query]))
    documents = [{"text": text} for text in TEXTS[:7]]
    jina = server.post("/rerank", query=query, documents=documents, top_n=1, return_documents=True)
    tei = server.post("/v1/reranking", query=query, texts=TEXTS[:7], return_text=True)

    assert [item["document"] for item in jina["results"]] == [documents[best]]
    assert (len(tei), tei[0]["index"], tei[0]["text"]) == (7, best, TEXTS[best])
    assert server.post("/v1/rerank", query="why " * 10**6, documents=["so " * 10**6])[
        "truncated"
    ] == [0]


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/v1/embeddings", {}, "input: is required"),
        ("/v1/embeddings", {"input": []}, "from 1 to the limit of 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "limit of 2048"),
        ("/v1/embeddings", {"input": [10**6]}, "outside 0 to 30521"),
        ("/v1/embeddings", {"input": [None]}, "input"),
        (
            "/v1/embeddings",
            {"input": ["a", TEXTS[LONG]], "truncate": False},
            "item 1 is over the model's limit of 256",
        ),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "only 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "float or base64"),
        ("/api/extra/embeddings", {"input": 5}, '"detail"'),
        ("/v1/rerank", {"documents": ["a"]}, "query: is required"),
        ("/v1/rerank", {"query": "a", "documents": [1]}, "must be text"),
    ],
)
def test_bad_input_is_named(server, path, body, said):
    answer = server.client.post(path, json=body)

    assert answer.status_code == 400 and said in answer.text


def test_it_runs_apart_from_the_chat_model_and_is_started_again(server):
    embedder = min(server.engines(), key=lambda process: (process.create_time(), process.pid))
    # With a seed there is no spare swipe, which would evaluate nothing.
    ask = {"prompt": "The tide was out. " * 10, "n_predict": 2, "seed": 1}
    server.post("/completion", **ask)
    embedder.suspend()
    with ThreadPoolExecutor() as threads:
        stuck = threads.submit(server.client.post, "/v1/embeddings", json={"input": "a"})
        during = server.post("/completion", **ask)
        assert not stuck.done()
        embedder.kill()
    until(lambda: not embedder.is_running())

    assert (
        least_cosine(vectors_of(server.post("/v1/embeddings", input=TEXTS[0])), VECTORS[:1]) > 0.999
    )
    assert (
        during["timings"]["prompt_n"]
        == server.post("/completion", **ask)["timings"]["prompt_n"]
        == 1
    )


def test_python_relays_both_to_another_tapster(server, tmp_path):
    query = next(iter(REFERENCE["scores"]))
    with open_model(backend=server.url, data_dir=tmp_path) as front:
        embedded, ranked = front.create_embedding(TEXTS), front.rerank(query, iter(TEXTS))

    assert least_cosine(vectors_of(embedded)) > 0.999 and embedded["truncated"] == [LONG]
    assert ranked["results"] == server.post("/v1/rerank", query=query, documents=TEXTS)["results"]


def test_it_relays_to_llama_server(files, tmp_path):
    command = [llama_server_program(), "-m", files["embedder"], "--embeddings", "-t", 1]
    with (
        ServerProcess(command, tmp_path) as far,
        open_model(backend=far.url, data_dir=tmp_path) as front,
    ):
        assert least_cosine(vectors_of(front.create_embedding(TEXTS[:5])), VECTORS[:5]) > 0.999
        with pytest.raises(TapsterError, match="answered 501"):
            front.rerank("a", ["b"])


def test_start_up_says_when_a_model_is_of_the_wrong_kind(tiny_model, files, tmp_path, monkeypatch):
    without_pooler = tmp_path / "reranker.gguf"
    planned = bert.plan_tensors
    monkeypatch.setattr(
        bert, "plan_tensors", lambda f: [t for t in planned(f) if t.name not in POOLER]
    )
    convert_to_gguf(hub.fetch(REFERENCE["reranker"], None), without_pooler)
    for settings, said in [
        ({"reranker_model": without_pooler}, "lacks BERT's pooler"),
        ({"embedding_model": files["reranker"]}, "goes after --reranker-model"),
        ({"reranker_model": files["embedder"]}, "is no reranker"),
        ({"embedding_model": tiny_model()}, "set --pooling"),
    ]:
        with pytest.raises(StartupError, match=said):
            open_model(tiny_model(), data_dir=tmp_path, **{k: str(v) for k, v in settings.items()})


def test_a_decoder_embeds_each_text_of_a_batch_as_it_does_alone(tiny_model, tmp_path):
    settings = {
        "embedding_model": str(tiny_model()),
        "pooling": "last",
        "ctx_size": 256,
        "threads": 1,
    }
    with open_model(tiny_model(), data_dir=tmp_path, **settings) as model:
        together = vectors_of(model.create_embedding(TEXTS[:5]))
        alone = np.concatenate([vectors_of(model.create_embedding(text)) for text in TEXTS[:5]])
        with pytest.raises(TapsterError, match="--reranker-model"):
            model.rerank("a", ["b"])

    assert least_cosine(together, alone) > 0.999 > least_cosine(together, alone[::-1])


def test_a_koboldcpp_file_names_its_embedding_model_and_projector(tmp_path):
    on_hub = "https://huggingface.co/a/b/resolve/main/mmproj.gguf"
    keys = {
        "model": "m.gguf",
        "embeddingsmodel": "e.gguf",
        "embeddingsmaxctx": 0,
        "embeddingsgpu": True,
    }
    (tmp_path / "e.gguf").touch()
    (tmp_path / "c.kcpps").write_text(json.dumps(keys | {"mmproj": on_hub, "mmprojcpu": True}))

    assert read_flags([str(tmp_path / "c.kcpps")]) == {
        "model": "m.gguf",
        "embedding_model": str(tmp_path / "e.gguf"),
        "embedding_gpu": True,
        "mmproj": "a/b:mmproj.gguf",
        "mmproj_offload": False,
    }
