import pytest

from ragenv import UsageError
from ragenv.files.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["", "é", "3 \u00d7 4 in €?", "charset=windows-1252 é", "Ã©}{¤¶§" * 999],
    ids=["empty", "short", "symbols", "names an encoding", "garbled"],
)
def test_the_encoding_does_not_depend_on_what_the_text_says(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Zoë\n\n".encode("utf-8-sig") + "Zoë".encode("cp1252"), "line 3 is not valid UTF-8"),
        ("a\r\n你好".encode("gbk"), "line 2 is not valid UTF-8"),
        (b"a\r" + "жизнь".encode("cp1251"), "line 2 is not valid UTF-8"),
        ("a\nb\nc".encode("utf-16")[:-1], "line 3 is not valid UTF-16"),
        ("a\nb".encode("utf-16-le"), "line 1 has a NUL byte"),
        ("a\nb".encode("utf-32"), "line 1 has a NUL byte"),
    ],
    ids=["one row in cp1252", "gbk", "cp1251", "cut off", "no byte order mark", "utf-32"],
)
def test_any_other_encoding_is_refused_with_the_line(tmp_path, data, cause):
    (path := tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(UsageError, match=f"a.txt, {cause}.* Save the file as UTF-8"):
        read_text(path)
