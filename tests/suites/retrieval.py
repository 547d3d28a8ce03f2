"""usage: retrieval.py URL embed|rerank

OpenAI's, LangChain's and Cohere's clients against all-MiniLM-L6-v2 or ms-marco-MiniLM-L6-v2. The numbers are those of
sentence-transformers 6.3, from `scripts/retrieval.py`.
"""

import sys

import cohere
import openai
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["A llama is a camelid.", "Berlin is known for its museums.", "Berlin has 3.5 million inhabitants."]
COSINES = [-0.05034, 0.55391, 0.85674]
LOGITS = [-11.2148, -4.2954, 8.6423]


def assert_close(got: list[float], expected: list[float], limit: float) -> None:
    assert all(abs(a - b) < limit for a, b in zip(got, expected, strict=True)), (got, expected)


def embed() -> None:
    query, *vectors = (item.embedding for item in client.embeddings.create(model=model, input=[QUERY, *DOCUMENTS]).data)
    assert_close([sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors], COSINES, 1e-4)

    # Otherwise LangChain sends the ids of OpenAI's own tokenizer.
    embeddings = OpenAIEmbeddings(model=model, base_url=url + "/v1", api_key="unused", check_embedding_ctx_length=False)
    store = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings)
    assert [found.page_content for found in store.similarity_search(QUERY)] == DOCUMENTS[::-1]

    embedded = cohere.ClientV2("unused", base_url=url).embed(
        model=model, texts=[QUERY], input_type="search_query", embedding_types=["float", "binary"]
    )
    assert_close(embedded.embeddings.float_[0], query, 1e-6)
    assert len(embedded.embeddings.binary[0]) == len(query) // 8


def rerank() -> None:
    for version in cohere.Client, cohere.ClientV2:
        results = version("unused", base_url=url).rerank(model=model, query=QUERY, documents=DOCUMENTS).results
        assert [result.index for result in results] == [2, 1, 0]
        assert_close([result.relevance_score for result in results], LOGITS[::-1], 1e-3)
    ranked = CohereRerank(model=model, base_url=url, cohere_api_key="unused", top_n=2).rerank(DOCUMENTS, QUERY)
    assert [result["index"] for result in ranked] == [2, 1], ranked


url, task = sys.argv[1:]
client = openai.OpenAI(base_url=url + "/v1", api_key="unused", max_retries=0)
model = client.models.list().data[0].id
{"embed": embed, "rerank": rerank}[task]()
print("PASS", task)
