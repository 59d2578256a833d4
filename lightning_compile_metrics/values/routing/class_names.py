"""The user's class names during one Trainer call: which list labels which value."""

import inspect
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from operator import attrgetter

from ..._compat import lightning
from ..._messages import Messages, quoted, summary
from ...labels import LabelError, Labels, is_known_later, is_per_key, read_labels

_SUFFIXES = re.compile(r"_(step|epoch)$")


class ClassNames:
    """Finds the labels for a logged value among the `class_names`.

    Functions and attributes are read when a value first asks for names, which is after every `setup` hook.
    """

    def __init__(self, given: object, trainer: lightning.Trainer, messages: Messages) -> None:
        self._given, self._trainer, self._messages = given, trainer, messages
        self._labels: dict[str | None, Labels] = {}
        self._used: set[Labels] = set()
        self._misfits: dict[str | None, str] = {}

    def names_for(self, key: str, count: int | None, is_per_class: bool) -> Labels | None:
        """Names for `count` entries logged as `key`, or with None the key's list whatever its length.

        A single list only labels what is known to be per class.
        """
        for glob in self._sources:
            applies = is_per_class if glob is None else glob == key or fnmatchcase(key, glob)
            if applies and (labels := self._labels_of(glob)):
                if count in (None, len(labels)):
                    self._used.add(labels)
                    return labels
                self._misfits.setdefault(glob, f"{key!r} has {count} entries")
        return None

    def of_masks(self, sent_as: str) -> Labels | None:
        """The names for masks. The key that they are sent under may end in Lightning's suffixes, or a dataloader's."""
        keys = (sent_as, _SUFFIXES.sub("", sent_as), _SUFFIXES.sub("", sent_as.rpartition("/")[0]))
        return next(filter(None, (self.names_for(key, None, True) for key in keys)), None)

    def conclude(self) -> None:
        """Warn of each list that has labelled nothing, because its length did not fit."""
        for glob, misfit in self._misfits.items():
            if (labels := self._labels[glob]) not in self._used:
                self._messages.warn(
                    f"The {len(labels)} names in {_argument(glob)} ({quoted(labels, 3)}) labelled nothing: {misfit}. "
                    "Give one name per class, including the background."
                )

    @cached_property
    def _sources(self) -> Mapping[str | None, object]:
        """By glob. A single list is under None."""
        given = self._looked_up(None, self._given)
        if is_per_key(given):
            return {glob: source for glob, source in given.items() if isinstance(glob, str)}
        return {} if given is None else {None: given}

    def _labels_of(self, glob: str | None) -> Labels:
        if glob not in self._labels:
            source = self._looked_up(glob, self._sources[glob])
            try:
                self._labels[glob] = () if source is None else read_labels(source)
            except LabelError as error:
                self._labels[glob] = ()
                self._give_up(glob, str(error))
        return self._labels[glob]

    def _looked_up(self, glob: str | None, source: object) -> object:
        """What an attribute or a function has. A run is worth more than its labels, so a fault is only a warning."""
        if not is_known_later(source):
            return source
        try:
            found = self._attribute(source) if isinstance(source, str) else source
            found = self._call(found) if callable(found) and is_known_later(found) else found
        except Exception as error:
            self._give_up(glob, f"could not be read ({summary(error)})")
            return None
        if found is None:
            self._give_up(glob, "is None, or names an attribute that neither the module nor the datamodule has set")
        return found

    def _attribute(self, path: str) -> object:
        for holder in (self._trainer.lightning_module, self._trainer.datamodule):
            try:
                if (found := attrgetter(path)(holder)) is not None:
                    return found
            except AttributeError:
                continue
        return None

    def _call(self, function: Callable[..., object]) -> object:
        """With nothing, with the module, or with `(trainer, module)` as a hook is. A parameter's name may choose."""
        trainer, module = self._trainer, self._trainer.lightning_module
        parameters = inspect.signature(function).parameters.values() if not inspect.isbuiltin(function) else ()
        needed = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        by_name = {"trainer": trainer, "module": module, "pl_module": module, "datamodule": trainer.datamodule}
        by_place = (trainer, module) if len(needed) > 1 else (module,)
        return function(*(by_name.get(name, default) for name, default in zip(needed, by_place, strict=False)))

    def _give_up(self, glob: str | None, problem: str) -> None:
        self._messages.warn(f"{_argument(glob)} {problem}. The classes keep their numbers.")


def _argument(glob: str | None) -> str:
    return "`class_names`" if glob is None else f"`class_names[{glob!r}]`"
