"""The Lua scripts in `lua/`, each of which Redis runs as one atomic step.

They go by EVAL, not EVALSHA: the text is small beside a batch, and no restart or failover can have forgotten it.
"""

import functools
from collections.abc import Sequence
from importlib.resources import files

from longhist.featurestore.connection import Command


def script(
    name: str, keys: Sequence[str | bytes], *arguments: str | bytes | int, even_when_full: bool = False
) -> Command:
    return ("EVAL", _source(name, even_when_full), len(keys), *keys, *arguments)


@functools.cache
def _source(name: str, even_when_full: bool) -> bytes:
    # With a first line like this, Redis refuses the script whole when it is full or read-only, not half way through.
    first = "#!lua flags=allow-oom" if even_when_full else "#!lua"
    return "\n".join([first, *_lines(name)]).encode()


def _lines(name: str) -> list[str]:
    lines: list[str] = []
    for line in map(str.strip, (files(__package__) / f"lua/{name}.lua").read_text().splitlines()):
        if line.startswith("--include "):
            lines += _lines(line.removeprefix("--include "))
        elif line and not line.startswith("--"):
            lines.append(line)
    return lines
