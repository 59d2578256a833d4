"""Keys in the characters that MLflow takes."""

import re
from collections.abc import Callable, Mapping

from ..._messages import Messages
from .encoding import shortened

_DROPPED_BY_LIGHTNING = re.compile(r"[^a-zA-Z0-9_/. -]")
# MLflow uses keys as paths, and refuses those that a path would normalise.
_REFUSED = re.compile(rf"{_DROPPED_BY_LIGHTNING.pattern}|^/|/$|(?<=/)/|^\.(?=\.|/|$)|(?<=/)\.(?=\.?(/|$))")
_MAX_KEY = 150  # an image's file name adds about 90 characters, and has at most 255


def escaped(key: str) -> str:
    """A key in MLflow's characters. Each other character becomes its code point: "é" is "_u00e9"."""
    return shortened(_REFUSED.sub(lambda match: f"_u{ord(match[0]):04x}", key), _MAX_KEY)


class ScalarKeys:
    """Wraps `MLFlowLogger.log_metrics`, which drops characters from keys, so that class names would collide."""

    def __init__(self, made_by_plugin: Callable[[str], bool], messages: Messages) -> None:
        self._made_by_plugin, self._messages = made_by_plugin, messages
        self._stored: dict[str, str] = {}
        self._taken: set[str] = set()

    def __call__(self, log_metrics: Callable[..., None], metrics: Mapping[str, float], step: int | None = None) -> None:
        for key in sorted(metrics.keys() - self._stored.keys(), key=lambda key: (escaped(key) != key, key)):
            self._stored[key] = self._choose(key)
        log_metrics({self._stored[key]: value for key, value in metrics.items()}, step)

    def _choose(self, key: str) -> str:
        """A user's own key keeps the name that plain Lightning gives it, unless that is taken or refused."""
        stripped = _DROPPED_BY_LIGHTNING.sub("", key)
        if not self._made_by_plugin(key) and stripped not in self._taken and not _REFUSED.search(stripped):
            self._taken.add(stripped)
            return key
        name = escaped(key)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        if name != key:
            text = f"MLflow does not take the key {key!r} as it is, and stores it as {name!r}. Other keys may follow."
            self._messages.warn(text, topic="mlflow keys")
        return name
