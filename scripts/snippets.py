"""snippets.py FOLDER: writes each fenced block of the manual to a file named for its place."""

import re
import sys
from pathlib import Path

SUFFIXES = {"c": "c", "cmake": "cmake", "cpp": "cu", "python": "py", "sh": "sh"}
BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def main(folder: Path) -> None:
    doctests = Path("src/manual.rs").read_text()
    for page in [Path("README.md"), *Path("docs").glob("*.md")]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            language, line = block[1], text.count("\n", 0, block.start()) + 1
            if language in SUFFIXES:
                (folder / f"{page.stem}-{line}.{SUFFIXES[language]}").write_text(block[2])
            elif language == "rust" and f'"../{page}"' not in doctests:
                sys.exit(f"{page}:{line}: add this page to src/manual.rs")
            elif language not in ("rust", "text"):
                sys.exit(f"{page}:{line}: nothing checks a block in {language or 'no language'}")
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
            if not (page.parent / link).exists():
                sys.exit(f"{page}: there is no {link}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
