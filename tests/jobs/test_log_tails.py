import pytest

from poolkeeper.jobs.log_tails import LOG_TAIL_BYTES, read_log_tail

KEY = "-----BEGIN KEY-----\n" + "\n".join(f"{number:04}-secret-line-of-the-key" for number in range(400)) + "\n}"
TOKEN = "".join(f"{number:05}" for number in range(3000))


def shown(text, *secrets):
    return read_log_tail([text.encode()[-LOG_TAIL_BYTES:]], secrets).last_lines


def test_it_is_the_last_lines_as_a_terminal_shows_them():
    text = "".join(f"line {number}\r\n" for number in range(5000)) + "10%\r\x1b[31m99%\x1b[0m\n\n\0\x1b]0;title\a\n"
    assert shown(text).split("\n") == [*(f"line {number}" for number in range(4990, 5000)), "99%", "??]0;title?"]
    assert len(shown("x" * 100_000)) == 1024
    assert read_log_tail([b"out \xff\n", b"error"], ()).last_lines == "out \ufffd\nerror"


@pytest.mark.parametrize(
    ("text", "secret", "expected"),
    [
        ("login with hunter2 failed", "hunter2", "login with [hidden] failed"),
        ("\x1b[1mhun\x1b[0mter2", "hunter2", "[hidden]"),
        ('{"password": "a\\"b\\u00e9"}', 'a"bé', '{"password": "[hidden]"}'),
        ("+ echo 0007-secret-line-of-the-key }", KEY, "+ echo [hidden] }"),
        (f"{KEY}\nrefused", KEY, "[hidden]\nrefused"),
        (f"{TOKEN}\nrefused", TOKEN, "[hidden]\nrefused"),
    ],
    ids=["plain", "coloured", "in JSON", "one line of it", "many lines cut off", "one line cut off"],
)
def test_secrets_are_masked(text, secret, expected):
    assert shown(text, secret) == expected


def test_the_launchers_lines_are_read_and_not_shown():
    ending = read_log_tail(
        [b"", b"no newlinepoolkeeper: peak memory 3 KiB\n\npoolkeeper: staging failed: can't a/b\n"], ()
    )
    assert ending == ("no newline", 3072, "can't a/b")
