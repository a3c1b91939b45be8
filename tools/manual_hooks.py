"""MkDocs hooks, so that pages written for GitHub also make a site."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
# Pages that live outside docs/. The site has them under the same paths.
OUTSIDE = ("CHANGELOG.md", "CONTRIBUTING.md", "configs/README.md")
# Code comes first, so that nothing in it is taken for a link.
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\[([^\]]*)\]\((?!\w+:)([^)#]+)(#[^)]*)?\)", re.S)


def on_files(files: Files, config: Any) -> Files:
    for name in OUTSIDE:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def relinked(markdown: str, page: str) -> str:
    """Links as the site needs them. One to a file that only the repository has becomes text."""
    folder = posixpath.dirname(page)

    def link(match: re.Match[str]) -> str:
        text, path, anchor = match.groups("")
        if not path:
            return match[0]
        target = posixpath.normpath(posixpath.join("" if page in OUTSIDE else "docs", folder, path))
        if target.startswith("docs/") or target in OUTSIDE:
            return f"[{text}]({posixpath.relpath(target.removeprefix('docs/'), folder)}{anchor})"
        return text if (ROOT / target).exists() else match[0]

    return _CODE_OR_LINK.sub(link, markdown)


def with_plain_bars(markdown: str) -> str:
    """GitHub needs a bar escaped within code in a table, where Python-Markdown would print that."""

    def row(match: re.Match[str]) -> str:
        return re.sub("`[^`]*`", lambda code: code[0].replace(r"\|", "|"), match[0])

    return re.sub(r"^\|.*", row, markdown, flags=re.M)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return with_plain_bars(relinked(markdown, page.file.src_uri))
