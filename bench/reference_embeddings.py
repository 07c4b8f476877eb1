"""Records what sentence-transformers gives, for the tests to compare Tapster with.

It needs that package, and so PyTorch, and nothing of Tapster's:

    python bench/reference_embeddings.py
"""

import base64
import json
from importlib.metadata import version
from pathlib import Path

from sentence_transformers import CrossEncoder, SentenceTransformer

TARGET = Path(__file__).parents[1] / "tests/proxy/reference_embeddings.json"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "The ferry leaves at dawn, if the river has gone down by then.",
    '*She slides a tankard across the bar.* "Two coppers, and no credit."',
    "My sister keeps bees behind the mill, and sells the honey on market days.",
    "A room costs four silver a night, with breakfast and a stall for your horse.",
    "Wolves took three sheep from the upper pasture last winter.",
    "Ale is two coppers a mug; the dark stout from the coast is three.",
    "The last boat across the river goes at sunset.",
    "Zo\u00eb's na\u00efve caf\u00e9 \u2014 \u732b\u304c\u597d\u304d "
    "\U0001f37a \u041f\u0440\u0438\u0432\u0435\u0442!",
    "  UPPER case,\ttabs\r\nand 12,345.67 numbers...  ",
    "Hi",
    "",
    "The road wound on through wet pines, and nobody spoke of the toll at the bridge. " * 40,
]
QUERIES = [
    "When can I cross the river?",
    "How much does a drink cost?",
    "Where can I sleep tonight?",
    "Are there dangerous animals nearby?",
]


def main() -> None:
    vectors = SentenceTransformer(EMBEDDER).encode(TEXTS)
    reranker = CrossEncoder(RERANKER)
    scores = {query: reranker.predict([(query, text) for text in TEXTS]) for query in QUERIES}
    record = {
        "made with": f"sentence-transformers {version('sentence-transformers')}",
        "embedder": EMBEDDER,
        "reranker": RERANKER,
        "texts": TEXTS,
        "vectors as float16": [base64.b64encode(row.astype("<f2")).decode() for row in vectors],
        "scores": {query: [round(float(s), 4) for s in row] for query, row in scores.items()},
    }
    TARGET.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
