import pytest

from ragenv.textfiles import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["", "é", "3 \u00d7 4 in €?", "charset=windows-1252 é", "Ã©}{¤¶§" * 999],
    ids=["empty", "short", "symbols", "names an encoding", "garbled"],
)
def test_the_encoding_does_not_depend_on_what_the_text_says(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(path) == text
