"""vLLM's CPU build, in an interpreter of its own, because it pins torch and transformers.

That interpreter runs this module. It plays the episodes beside the engine, with no HTTP between them.
"""

import asyncio
import contextlib
import ctypes.util
import importlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed.peers.episodes import (
    EPISODE_TOKENS,
    EPISODES,
    REPLY_TOKENS,
    Completion,
    Player,
    Turn,
    play,
)

_OPTIONS = {
    "max_model_len": EPISODE_TOKENS,
    "max_num_seqs": EPISODES,
    "max_num_batched_tokens": 2048,
    "enable_prefix_caching": True,
    "block_size": 32,  # The smallest on a CPU. Only whole blocks of a prefix are reused.
    "enforce_eager": False,
    "skip_tokenizer_init": True,
    "generation_config": "vllm",
    "distributed_executor_backend": "uni",
}
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Otherwise it sets a core aside.
    "VLLM_LOGGING_LEVEL": "ERROR",
}


@contextlib.contextmanager
def started(python: Path, threads: int, options: dict[str, Any]) -> Iterator[Player]:
    # vLLM's guide asks for this allocator and for Intel's OpenMP, where they are installed.
    libraries = [ctypes.util.find_library("tcmalloc_minimal")]
    libraries += map(str, python.absolute().parent.parent.glob("lib/libiomp5.so"))
    variables = {"LD_PRELOAD": ":".join(filter(None, libraries))} | _VARIABLES | os.environ
    variables["OMP_NUM_THREADS"] = str(threads)
    command = [str(python), "-m", __name__, json.dumps(_OPTIONS | options)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, text=True) as process:

        def play_once(repeat: int) -> list[Turn]:
            assert process.stdin and process.stdout
            print(repeat, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"vLLM ended with exit status {process.wait()}.")
            return [tuple(turn) for turn in json.loads(line)]

        try:
            yield Player(process.pid, play_once)
        finally:
            process.kill()


def _main() -> None:
    """For each repeat's number on standard input, print that repeat's turns."""
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    vllm = importlib.import_module("vllm")
    engine = vllm.LLM(**json.loads(sys.argv[1])).llm_engine
    sampling = vllm.SamplingParams(
        max_tokens=REPLY_TOKENS,
        logprobs=0,
        ignore_eos=True,
        detokenize=False,
        output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
    )
    request_ids = map(str, itertools.count())
    futures: dict[str, asyncio.Future[Any]] = {}

    async def sample(prompt: list[int]) -> Completion:
        request_id = next(request_ids)
        engine.add_request(request_id, {"prompt_token_ids": prompt}, sampling)
        futures[request_id] = asyncio.Future()
        reply = await futures[request_id]
        steps = zip(reply.token_ids, reply.logprobs, strict=True)
        return list(reply.token_ids), [candidates[id].logprob for id, candidates in steps]

    async def play_and_step(repeat: int) -> list[Turn]:
        playing = asyncio.create_task(play(sample, repeat))
        while not playing.done():
            for output in engine.step() if futures else ():
                futures.pop(output.request_id).set_result(output.outputs[0])
            await asyncio.sleep(0)  # Episodes that have their reply now ask again.
        return playing.result()

    for line in sys.stdin:
        print(json.dumps(asyncio.run(play_and_step(int(line)))), file=results, flush=True)


if __name__ == "__main__":
    _main()
