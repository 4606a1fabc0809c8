"""snippets.py FOLDER: checks the manual's links and contents, and writes out each fenced block."""

import re
import sys
from pathlib import Path

SUFFIXES = {"c": "c", "cmake": "cmake", "cpp": "cu", "python": "py", "sh": "sh"}
BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def check_links(page: Path, text: str) -> None:
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        if not target.exists():
            sys.exit(f"{page}: there is no {link}")
        # The book and an installed prefix hold the manual without the source tree.
        if page.parent.name == "docs" and link.startswith("../"):
            sys.exit(f"{page}: name {link} without a link, since it is outside the manual")
        if anchor and anchor not in anchors(target):
            sys.exit(f"{page}: {target} has no heading for #{anchor}")


def main(folder: Path) -> None:
    doctests, contents = Path("src/manual.rs").read_text(), Path("docs/SUMMARY.md")
    for page in Path("docs").glob("*.md"):
        if page != contents and f"({page.name})" not in contents.read_text():
            sys.exit(f"{page}: add this page to {contents}")
    for page in [Path("README.md"), Path("CONTRIBUTING.md"), *Path("docs").glob("*.md")]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            language, line = block[1], text.count("\n", 0, block.start()) + 1
            if language in SUFFIXES:
                (folder / f"{page.stem}-{line}.{SUFFIXES[language]}").write_text(block[2])
            elif language == "rust" and f'"../{page}"' not in doctests:
                sys.exit(f"{page}:{line}: add this page to src/manual.rs")
            elif language not in ("rust", "text"):
                sys.exit(f"{page}:{line}: nothing checks a block in {language or 'no language'}")
        check_links(page, text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
