import json

from huggingface_hub import HfApi, constants

from ragenv_train.run_folder import hub
from tests.servers import stand_in


def test_only_the_files_of_replaced_checkpoints_are_deleted(monkeypatch):
    stored = {
        "latest": "checkpoint/rank-0.safetensors",
        "replaced": "checkpoint/rank-0.safetensors",
        "tagged": "checkpoint/rank-0.safetensors",
        "the user's": "checkpoint/model.safetensors",
        "the user's too": "rank-0.safetensors",
    }
    deletions = []

    def answer(method, path, headers, body):
        if path.endswith("/lfs-files/batch"):
            deletions.append(json.loads(body)["deletions"])
            return 200, {}
        if path.endswith("/lfs-files"):
            common = {"oid": "0", "size": 1, "pushedAt": "2026-01-01T00:00:00.000Z"}
            return 200, [common | {"fileOid": oid, "filename": stored[oid]} for oid in stored]
        if "/refs" in path:
            branch, tag = ({"name": n, "ref": n, "targetCommit": n} for n in ("latest", "tagged"))
            return 200, {"branches": [branch], "tags": [tag], "converts": [], "pullRequests": []}
        oid = path.partition("/tree/")[2].partition("?")[0]
        lfs = {"oid": oid, "size": 1, "pointerSize": 1}
        return 200, [{"type": "file", "path": stored[oid], "size": 1, "oid": "0", "lfs": lfs}]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with stand_in(answer) as url:
        hub.delete_replaced_files(HfApi(endpoint=url, token=False), "me/mine")
    assert deletions == [{"sha": ["replaced"], "rewriteHistory": False}]
