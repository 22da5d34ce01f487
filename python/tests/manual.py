"""Finds the examples of the README and the manual: blocks of code, and commands within the text."""

import re
from dataclasses import dataclass

from support import ROOT

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(
    r"""(\w+=\S+\ )*                                    # variables, and then
    ( (make|pip|python3?|tensorboard|check-gpu)\ .+     # a tool with arguments,
    | (\S*mpirun\ .*)?lockstep\ [a-z-]+\ .+             # a verb with arguments,
    | (bench|tests|tools|examples)/\S+\ .+              # a script with arguments,
    | (\.bench/\S+|build)/bin/\S.* | \S+\.sh            # or a program.
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Block:
    page: str
    kind: str  # What follows the opening fence. docs/architecture.md lists the kinds.
    code: str


def blocks(*kinds: str, page: str | None = None) -> list[Block]:
    found = [Block(name, *each) for name in sorted(PAGES) for each in BLOCK.findall(PAGES[name])]
    return [block for block in found if block.kind in kinds and page in (None, block.page)]


def commands_in_text() -> list[str]:
    text = BLOCK.sub("", "\n".join(PAGES.values()))
    spans = {" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)}
    return sorted(filter(COMMAND.fullmatch, spans))


def is_lockstep(command: str) -> bool:
    return command.split()[0] in ("lockstep", "mpirun", "lockstep-mpirun")
