#!/usr/bin/env python3
"""usage: retrieval.py SCONCE_BINARY [--speed]

Holds real embedding models and a reranker to sentence-transformers. With `--speed`, it times all-MiniLM-L6-v2 beside that
and ONNX Runtime. It needs both, and transformers.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime
import sentence_transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDERS = [MINILM, "intfloat/e5-small-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["A llama is a camelid.", "Berlin is known for its museums.", "Berlin has 3.5 million inhabitants."]
ODD_TEXTS = ["", "Zoë's CAFÉ, 北京 🦙 [SEP]\t", "It goes on and on. " * 200]
SENTENCE = "the of a server answers many questions about models words memory quickly while people read long documents"
ROUNDS = 9

Post = Callable[[str, dict[str, Any]], Any]


@contextlib.contextmanager
def serving(sconce: str, model: str, dtype: str = "auto") -> Iterator[Post]:
    command = [sconce, "serve", model, "--host", "127.0.0.1", "--port", "0", "--disable-uvicorn-access-log"]
    command += ["--dtype", dtype]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            assert server.stdout
            port = next(found[1] for line in server.stdout if (found := re.search(r"http://127.0.0.1:(\d+)", line)))
            connection = http.client.HTTPConnection("127.0.0.1", int(port))

            def post(path: str, body: dict[str, Any]) -> Any:
                connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
                return json.load(connection.getresponse())

            yield post
        finally:
            server.terminate()


def embed(post: Post, texts: list[str]) -> Any:
    """Asks for the vectors in base64, as OpenAI's client does."""
    reply = post("/v1/embeddings", {"input": texts, "truncate_prompt_tokens": -1, "encoding_format": "base64"})
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in reply["data"]])


def check(sconce: str, dtype: str, vector_limit: float, logit_limit: float) -> None:
    texts = [QUERY, *DOCUMENTS, *ODD_TEXTS]
    for name in EMBEDDERS:
        expected = sentence_transformers.SentenceTransformer(name).encode(texts)
        with serving(sconce, name, dtype) as post:
            error = np.linalg.norm(embed(post, texts) - expected, axis=1) / np.linalg.norm(expected, axis=1)
        print(
            f"{name}, {dtype}: off by {error.max():.1e} of a vector's length. Products: {expected[1:4] @ expected[0]}"
        )
        assert error.max() < vector_limit, error
    documents = DOCUMENTS + ODD_TEXTS[1:]
    logits = sentence_transformers.CrossEncoder(RERANKER).predict([(QUERY, document) for document in documents])
    with serving(sconce, RERANKER, dtype) as post:
        scores = post("/score", {"queries": QUERY, "documents": documents, "truncate_prompt_tokens": -1})["data"]
    error = np.abs([item["score"] for item in scores] - logits)
    print(f"{RERANKER}, {dtype}: off by {error.max():.1e}. Logits: {logits[:3]}")
    assert error.max() < logit_limit, error
    assert (np.argsort([item["score"] for item in scores]) == np.argsort(logits)).all()


def onnx_encoder(tokenizer: Any) -> Callable[[list[str]], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    file = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file, options)

    def encode(texts: list[str]) -> Any:
        inputs = dict(tokenizer(texts, padding=True, return_tensors="np"))
        sums = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return encode


def speed(sconce: str) -> None:
    model, rng = sentence_transformers.SentenceTransformer(MINILM), random.Random(1)
    with serving(sconce, MINILM) as post:
        encoders: dict[str, Callable[[list[str]], Any]] = {
            "sconce": lambda texts: embed(post, texts),
            "sentence-transformers": model.encode,
            "ONNX Runtime": onnx_encoder(model.tokenizer),
        }
        for size, words, calls in [(32, (8, 120), 3), (32, (64, 64), 3), (1, (6, 14), 100)]:
            rates: dict[str, list[float]] = {name: [] for name in encoders}
            for _ in range(ROUNDS):
                texts = [" ".join(rng.choices(SENTENCE.split(), k=rng.randint(*words))) for _ in range(size * calls)]
                for name, encode in encoders.items():
                    # The threads of the one before spin for a while.
                    time.sleep(0.3)
                    encode(texts[:size])
                    began = time.perf_counter()
                    for first in range(0, len(texts), size):
                        encode(texts[first : first + size])
                    rates[name].append(len(texts) / (time.perf_counter() - began))
            medians = {name: round(statistics.median(own)) for name, own in rates.items()}
            ratio = statistics.median(own / max(others) for own, *others in zip(*rates.values(), strict=True))
            print(f"{size} at a time, of {words} words: {medians} texts a second, ratio {ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sconce")
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    if arguments.speed:
        speed(arguments.sconce)
    else:
        check(arguments.sconce, "float32", 1e-4, 1e-3)
        # `auto` may round to BF16. A distance of 0.014 is a cosine of 0.9999.
        check(arguments.sconce, "auto", 0.014, 0.1)
