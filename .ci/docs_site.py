"""What mkdocs.yml cannot say."""

import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PUBLISHED = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**/*.*", "examples/*.*")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Lay the site out as the repository is, so that the README is its home and each link works in both."""
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in sorted(ROOT.glob(pattern))]
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files(
        [*of_the_theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)]
    )


class FenceExamples(griffe.Extension):
    """Markdown would take a docstring's `>>>` for three nested quotations."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
