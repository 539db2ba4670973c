"""llama.cpp's server, with the model converted to a GGUF file."""

import asyncio
import contextlib
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks.speed.peers.episodes import (
    EPISODE_TOKENS,
    EPISODES,
    FIRST_PROMPT_TOKENS,
    GROUP_SIZE,
    OBSERVATION_TOKENS,
    REPLY_TOKENS,
    Completion,
    Player,
    Turn,
    play,
)
from benchmarks.speed.work import Skipped
from ragenv.errors import require
from ragenv_train.config.models import ModelSettings
from ragenv_train.models.loading import load_model

# On a CPU, it is fastest with fp32 keys and values and no flash attention, even for bf16 weights.
_FLAGS = f"""
--host 127.0.0.1 --offline --no-webui --log-verbosity 1 --cache-type-k f32 --cache-type-v f32
--parallel {EPISODES} --ctx-size {EPISODES * (EPISODE_TOKENS + 2)}
--cache-ram 0 --no-kv-unified --flash-attn off
""".split()
_REQUEST = {
    "n_predict": REPLY_TOKENS,
    "samplers": ["temperature"],
    "temperature": 1.0,
    "ignore_eos": True,
    "n_probs": 1,
    "cache_prompt": True,
    "response_fields": ["completion_probabilities", "timings"],
}
_SECONDS = 600


@contextlib.contextmanager
def started(server: Path, model: ModelSettings, threads: int, flags: list[str]) -> Iterator[Player]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(load_model(model.name), model.dtype, path := Path(folder, "model.gguf"))
        command = f"--port {port} --threads {threads}".split()
        command += ["--slot-save-path", folder, *_FLAGS, *flags]
        variables = os.environ | {"OMP_NUM_THREADS": str(threads)}  # For its BLAS.
        with subprocess.Popen([server, "--model", path, *command], env=variables) as process:
            try:
                _wait_until_ready(process, url)
                yield Player(process.pid, lambda repeat: asyncio.run(_play(url, repeat)))
            finally:
                process.kill()


def _wait_until_ready(process: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + _SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return
        time.sleep(0.5)
    raise RuntimeError("llama.cpp's server did not start.")


async def _play(url: str, repeat: int) -> list[Turn]:
    """Each turn of all the episodes is one request, because full batches are the fastest."""
    waiting: list[tuple[list[int], asyncio.Future[Completion]]] = []

    async def post(path: str, body: dict[str, Any]) -> Any:
        return (await client.post(path, json=body)).raise_for_status().json()

    async def fill_slots(prompts: list[list[int]]) -> None:
        """Compute each group's prompt once, and copy it to its episodes' slots.

        With `n_cmpl` the server would copy it too, but would drop the copies after one reply.
        """
        for group, prompt in enumerate(prompts[::GROUP_SIZE]):
            await post("/completion", {"prompt": prompt, "n_predict": 1, "id_slot": 0})
            await post("/slots/0?action=save", {"filename": f"group{group}"})
        for slot in range(len(prompts)):
            await post(f"/slots/{slot}?action=restore", {"filename": f"group{slot // GROUP_SIZE}"})

    async def send() -> None:
        prompts, futures = [prompt for prompt, _ in waiting], [future for _, future in waiting]
        waiting.clear()
        if len(prompts[0]) == FIRST_PROMPT_TOKENS:
            await fill_slots(prompts)
        answers = await post("/completion", _REQUEST | {"prompt": prompts})
        for future, answer in zip(futures, answers, strict=True):
            if answer["timings"]["prompt_n"] > OBSERVATION_TOKENS + 1:
                raise RuntimeError("llama.cpp's server computed a prefix again, which is unfair.")
            tokens = answer["completion_probabilities"]
            future.set_result(([t["id"] for t in tokens], [t["logprob"] for t in tokens]))

    async def sample(prompt: list[int]) -> Completion:
        if not waiting:
            requests.create_task(send())  # It starts once the other episodes have asked too.
        future: asyncio.Future[Completion] = asyncio.Future()
        waiting.append((prompt, future))
        return await future

    limits = httpx.Limits(max_keepalive_connections=0)  # The server drops idle connections.
    client = httpx.AsyncClient(base_url=url, timeout=_SECONDS, limits=limits, trust_env=False)
    async with client, asyncio.TaskGroup() as requests:
        return await play(sample, repeat)


def _write_gguf(model: Any, dtype: str, path: Path) -> None:
    gguf, config = require("gguf", "bench"), model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise Skipped("only a Llama with plain rotary embeddings can be converted")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    # The race needs no text, and the server gives no log-prob for a token that is part of a character.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([f"t{id}" for id in range(config.vocab_size)])
    writer.add_token_merges(["t0 t1"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        matrix = weight.detach()
        if ".q_proj." in name or ".k_proj." in name:
            # transformers rotates a head's rows i and i + half together; llama.cpp, 2i and 2i + 1.
            halves = matrix.unflatten(0, (-1, 2, config.head_dim // 2))
            matrix = halves.transpose(1, 2).reshape(matrix.shape)
        halved = dtype == "bfloat16" and matrix.ndim == 2  # It takes norms only in fp32.
        kind = gguf.GGMLQuantizationType["BF16" if halved else "F32"]
        stored_name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        writer.add_tensor(stored_name, gguf.quantize(matrix.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
