import json

import pytest

from ragenv import UsageError
from ragenv.sandbox import SandboxSettings
from ragenv.tools.loading import load_tools

DOCUMENTS = {
    "Owls": "The owl hunts at night. The owl has large eyes.",
    "Bees": "The bee visits flowers by day, and sleeps at night.",
    "東京": "東京は日本の首都です。",
}


def search(source, query, **settings):
    [tool] = load_tools([{"search": source, **settings}], SandboxSettings())
    return tool.execute(None, {"query": query}).text


@pytest.mark.parametrize("form", ["folder", "jsonl", "csv"])
def test_the_best_passages_come_first_in_any_form(tmp_path, form):
    source = tmp_path / f"documents.{form}"
    if form == "folder":
        source.mkdir()
        for title, text in DOCUMENTS.items():
            (source / f"{title}.md").write_text(text, "utf-16")
    elif form == "jsonl":
        source.write_text(
            "\n".join(json.dumps({"title": k, "contents": v}) for k, v in DOCUMENTS.items())
        )
    else:
        source.write_text(
            "Title;Text\r\n" + "".join(f"{k};{v}\r\n" for k, v in DOCUMENTS.items()), "utf-8-sig"
        )
    assert (
        search(source, "BEE at night?")
        == f"[1] Bees: {DOCUMENTS['Bees']}\n[2] Owls: {DOCUMENTS['Owls']}"
    )
    assert search(source, "日本") == f"[1] 東京: {DOCUMENTS['東京']}"
    assert search(source, "eyes", passage_words=5, top_k=1) == "[1] Owls: The owl has large eyes."
    assert search(source, "zebra") == search(source, "?!") == "No passage matches."


def test_documents_without_text_are_refused(tmp_path, caplog):
    (tmp_path / "rows.json").write_text('[{"words": "a"}]')
    with pytest.raises(UsageError, match="no text to search"):
        search(tmp_path, "a")
    assert "1 files in" in caplog.text
    with pytest.raises(UsageError, match=r"has no text\. Its columns: words"):
        search(tmp_path / "rows.json", "a")
