import gc
import multiprocessing.forkserver
import os
import sys

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Ray lowers its workers' priority, and they would then starve beside the other tests.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
gc.set_threshold(10_000)

pytest_plugins = ["tests.interpreter", "tests.own_agents", "tests.skips"]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", autouse=True)
def game_cache(request):
    """Games are built once for all test processes, and never in the user's own cache."""
    os.environ["RAGENV_CACHE"] = str(request.config.cache.mkdir("ragenv"))


@pytest.fixture(scope="session", autouse=True)
def fork_server(game_cache):
    """Started by a test, it would keep that test's folder and variables, and fail to import `tests`."""
    if "tests.processes" in sys.modules:
        multiprocessing.forkserver.ensure_running()


@pytest.fixture(autouse=True)
def no_earlier_warnings():
    """Outside a run, a warning is given once in each process, so an earlier test could use it up."""
    from ragenv.user.code import current_user_code

    current_user_code().warned_of.clear()


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Otherwise each full collection walks through all of torch and transformers."""
    gc.freeze()


@pytest.fixture
def tokenizer():
    from ragenv_train.models.tiny import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="session")
def smol():
    """The name of a real model, once it is in the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except LocalEntryNotFoundError as error:  # The hub cannot be reached.
        pytest.skip(f"{SMOL} cannot be fetched: {error}")
    return SMOL


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture
def level(tmp_path):
    """Options for the board that Left, Up, Up wins."""
    path = tmp_path / "level.txt"
    path.write_text("######\n#.####\n#  ###\n#$ ###\n# @ ##\n######\n")
    return {"levels": str(path), "split": None}


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no core is left waiting for them at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_cluster.py", "test_openenv.py"))
