"""Users' text on a terminal or in a log."""


def printable(text: str) -> str:
    """Escaped, so that it can't pose as another line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
