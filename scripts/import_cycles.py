"""Fails if the source files of one crate import each other in a circle.

Usage: import_cycles.py CRATE_FOLDER...

A file depends on the file that defines each item that it names, in a `use` or in a path. Declaring
a module or re-exporting from it is no dependency, and tests are left out.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Name = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|r#".*?"#|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.S)
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.S | re.M)
USE = re.compile(r"(\bpub(?:\([^)]*\))? )?\buse ([\w{][^;]*);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def leaves(tree: str) -> Iterator[tuple[str, Name]]:
    """Each name that a `use` tree brings in, with its path."""
    prefixes: list[Name] = [()]
    for branch, end in re.findall(r"([^{},]*)([{},]|$)", tree):
        text, _, alias = branch.strip().partition(" as ")
        path = prefixes[-1] + tuple(part for part in text.split("::") if part)
        if end == "{":
            prefixes.append(path)
        elif text:
            path = path[:-1] if path[-1] == "self" else path
            yield alias or path[-1], path
        if end == "}":
            prefixes.pop()


class Module:
    def __init__(self, file: Path) -> None:
        self.file = file
        code = TEST_MODULE.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
        uses = USE.findall(code)
        self.imports = {name: path for _, tree in uses for name, path in leaves(tree)}
        self.named = [path for public, tree in uses if not public for _, path in leaves(tree)]
        body = USE.sub("", code)
        self.named += [tuple(path.split("::")) for path in PATH.findall(body)]
        # A re-exported name counts only if the file uses it too.
        self.named += [(name,) for name in set(re.findall(r"\b[A-Z]\w*", body)) & set(self.imports)]


def read_crate(source: Path) -> dict[Name, Module]:
    modules = {}
    for file in source.rglob("*.rs"):
        name = file.relative_to(source).with_suffix("").parts
        if not any(part.endswith("tests") for part in name):
            is_folder = name[-1] == "mod" or name in [("lib",), ("main",)]
            modules[name[:-1] if is_folder else name] = Module(file)
    return modules


def definer(crate: dict[Name, Module], here: Name, path: Name, depth: int = 0) -> Name | None:
    """The module that defines what `path` means in `here`, or None if another crate does."""
    for index, part in enumerate(path):
        imported = crate[here].imports.get(part)
        if part in ("crate", "super", "self"):
            here = {"crate": (), "super": here[:-1], "self": here}[part]
        elif (*here, part) in crate:
            here = (*here, part)
        elif imported and imported != (part,) and depth < 10:
            return definer(crate, here, imported + path[index + 1 :], depth + 1)
        else:
            return here if index > 0 else None
    # Naming a module depends on nothing yet. The paths that go through it do.
    return None


def circles(crate: dict[Name, Module]) -> Iterator[list[Path]]:
    needs = {
        name: {definer(crate, name, path) for path in module.named} - {name}
        for name, module in crate.items()
    }
    graph = {name: {other for other in needs[name] if other is not None} for name in sorted(needs)}
    while True:
        try:
            TopologicalSorter({name: sorted(others) for name, others in graph.items()}).prepare()
            return
        except CycleError as error:
            circle = error.args[1][::-1]
            yield [crate[name].file for name in circle]
            graph[circle[-2]].remove(circle[-1])


def main() -> int:
    found = [each for folder in sys.argv[1:] for each in circles(read_crate(Path(folder, "src")))]
    for circle in found:
        print("imports form a circle:", " -> ".join(map(str, circle)))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
