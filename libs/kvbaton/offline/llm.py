"""Generation from a Python program, with no server to start.

with kvbaton.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for result in llm.generate(["The capital of France is", "Water boils at"], max_tokens=8):
        print(result.text)
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from kvbaton.client import Client, Result
from kvbaton.config import load_config
from kvbaton.offline.prefixes import prefix_key
from kvbaton.offline.private_cluster import PrivateCluster

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model on a private cluster, which ends with the `with` block, with `close()`, or with this program.

    `model` is a hub name or a folder. `config` takes the keys of a config file, and the flags of `kvbaton serve` with
    underscores, such as `max_model_len`. A cluster that cannot start raises SetupError.
    """

    def __init__(self, model: str | os.PathLike[str], **config: Any) -> None:
        self._cluster = PrivateCluster(load_config(None, (), **_with_paths_as_text({"model": model, **config})))

    def generate(self, prompts: Prompt | Iterable[Prompt], *, use_tqdm: bool = True, **sampling: Any) -> list[Result]:
        """Continues one prompt or many, each a text or a list of token ids. Returns a result for each, in order.

        `sampling` takes the options of `Client.generate`. Every token is scored, and `logprobs=N` also lists the N
        likeliest. If a prompt is refused, this raises its RequestError and cancels the others.
        """
        if isinstance(prompts, Mapping):
            raise TypeError("prompts should be a text, a list of token ids, or a list of either, not a dict")
        many: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        if many and isinstance(many[0], Integral):
            many = [many]
        return self._run([_prompt_fields(prompt) for prompt in many], sampling, use_tqdm)

    def chat(
        self, conversations: Conversation | Iterable[Conversation], *, use_tqdm: bool = True, **sampling: Any
    ) -> list[Result]:
        """Answers one conversation or many, each a list of messages in OpenAI's shape. Otherwise like `generate`."""
        many: list[Any] = list(conversations)
        if many and isinstance(many[0], Mapping):
            many = [many]
        return self._run([_chat_fields(conversation) for conversation in many], sampling, use_tqdm)

    def close(self) -> None:
        """Ends the cluster, and returns once its memory is free."""
        self._cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, prompts: list[dict[str, Any]], sampling: dict[str, Any], use_tqdm: bool) -> list[Result]:
        """Uses threads and not asyncio, since a notebook's thread is already running an event loop."""
        cluster = self._cluster
        if cluster.closed:
            raise RuntimeError("this LLM has been closed")
        options = _client_options(sampling)
        order = sorted(range(len(prompts)), key=lambda index: prefix_key(prompts[index]))
        results: dict[int, Result] = {}
        # The client closes before the threads are joined. That cancels the calls in progress, after an error or Ctrl-C.
        with (
            ThreadPoolExecutor(max(2, cluster.concurrency // (options.get("n") or 1))) as threads,
            Client(cluster.grpc_address, api_key=cluster.api_key, tls=False) as client,
            tqdm(total=len(prompts), unit="prompt", disable=not use_tqdm) as bar,
        ):
            try:
                indexes = {threads.submit(client.generate, **prompts[index], **options): index for index in order}
                for call in as_completed(indexes):
                    if error := call.exception():
                        error.add_note(f"It was raised for the prompt at index {indexes[call]}.")
                    results[indexes[call]] = call.result()
                    bar.update()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
        return [results[index] for index in range(len(prompts))]


def _with_paths_as_text(config: Mapping[str, Any]) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _with_paths_as_text(value)
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return {key: convert(value) for key, value in config.items()}


def _prompt_fields(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Collection) and all(isinstance(token, Integral) for token in prompt):
        return {"tokens": [int(token) for token in prompt]}
    raise TypeError(f"a prompt should be a text or a list of token ids, not {prompt!r:.80}; chat() takes messages")


def _chat_fields(conversation: Any) -> dict[str, Any]:
    if isinstance(conversation, Collection) and all(isinstance(message, Mapping) for message in conversation):
        return {"messages": list(conversation)}
    raise TypeError('a conversation should be a list of messages, such as [{"role": "user", "content": "Hello"}]')


def _client_options(sampling: dict[str, Any]) -> dict[str, Any]:
    """Tokens are scored unless the caller says otherwise. `logprobs` is vLLM's name for `top_logprobs`."""
    options = dict(sampling)
    logprobs = options.pop("logprobs", True)
    if isinstance(logprobs, bool):  # as in OpenAI's chat API, where `top_logprobs` gives the number
        logprobs = 0 if logprobs else None
    elif "top_logprobs" in options:
        raise TypeError("give the number of likeliest tokens as logprobs or as top_logprobs, not both")
    return {"top_logprobs": logprobs} | options
