"""Checks that a dependency still has the private names that a part of this package uses."""

from collections.abc import Iterable
from operator import attrgetter


def missing_name(owner: object, paths: Iterable[str]) -> str | None:
    """Why a gate is closed, such as "it has no `_dynamo.config`". None if `owner` has all the dotted paths."""
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            return f"it has no `{path}`"
    return None
