"""Stands between the user's calls and one metric for the length of a Trainer call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .._compat import torchmetrics as compat
from .._messages import add_context
from .._patch import Patches
from .checks import InputChecks
from .epoch_metric import BadBatch, EpochMetric
from .extremes import Extremes
from .kernels import compute_kernel
from .moment import Moment
from .precision import Precision, widened, without_half_default
from .scopes import Scope, Scopes
from .unit import State, Unit, copied
from .updater import Call, Forward, Update, Updater, owned


class Tracker:
    def __init__(self, path: str, unit: Unit, precision: Precision, scopes: Scopes, moment: Moment, fast: bool) -> None:
        self.path = self.label = path
        self.unit, self.scopes, self.patches = unit, scopes, Patches()
        self.checks = InputChecks(unit.root)
        self.version = 0
        """Changes with every update and reset."""
        self.updated_in: set[str] = set()
        self.logged_in: set[str] = set()
        """The stages that have logged their own samples of it."""
        self.batch: list[Update] = []
        """What this batch has added, in case its own value is asked for."""
        self.ended_with_forward = False

        self._moment, self._precision = moment, precision
        self._busy = False  # calls that the metric makes on itself pass straight through
        self._updater = Updater(unit, self.checks, moment, fast, lambda: self.showing(unit.fresh(), None))
        self._compute_kernel = compute_kernel(unit.root) if fast else None
        self._extremes = Extremes(unit)

        self.patches.callback(precision.restore)
        self.patches.callback(unit.settle)
        for node in unit.nodes:
            self.patches.wrap(node, "forward", partial(self._forward, node, node.update))
            self.patches.wrap(node, "update", partial(self._update, node))
            self.patches.wrap(node, "compute", partial(self._compute, node))
        self.patches.wrap(unit.root, "reset", self._reset)
        self.patches.wrap(unit.root, "merge_state", self._merge_state)

    def batch_record(self) -> list[Update]:
        return list(map(owned, self.batch))

    def state_of(self, record: list[Update]) -> State:
        with self.passing_through():
            return without_half_default(self._updater.state_of, record)

    @contextmanager
    def showing(self, state: State, scope: Scope | None) -> Iterator[None]:
        """Let the metric compute on `state`, with no sync of its own. `scope` is None for a batch's value."""
        with self.passing_through(), Patches() as patches, self.unit.showing(copied(state, tensors=False)):
            for node in self.unit.nodes:
                patches.set(node, compat.SYNCS_ON_COMPUTE, node.dist_sync_fn is not None and scope is not None)
            self._extremes.use_those_of(scope, patches)
            yield

    @contextmanager
    def passing_through(self) -> Iterator[None]:
        self.unit.settle()
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy

    def undo_from_here(self, patches: Patches) -> None:
        """When `patches` closes, the metric is as it is now."""
        self.scopes.undo_from_here(patches)
        self._extremes.undo_from_here(patches)

    def leave_inference_mode(self) -> None:
        """A tensor made under `inference_mode` cannot be updated in place outside of it."""
        with torch.inference_mode(False):
            for node in self.unit.nodes:
                for name in compat.defaults(node):
                    if isinstance(value := getattr(node, name), Tensor) and value.is_inference():
                        setattr(node, name, value.clone())

    def _update(self, node: Metric, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if self._busy:
            original(*args, **kwargs)
        else:
            self._feed(node, original, None, args, kwargs)

    def _forward(self, node: Metric, update: Callable[..., None], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._busy:
            return original(*args, **kwargs)
        if not compat.has_standard_forward(node):
            update = original  # it need not take the same arguments, or do the same
        value = self._precision.narrowed(self._feed(node, update, original, args, kwargs), keep_large=False)
        vars(node)[compat.FORWARD_CACHE] = value
        self._moment.origins[id(value)] = (value, node)
        return value

    def _feed(self, node: Metric, update: Any, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        moment = self._moment
        if self._precision.widens_input:
            args, kwargs = tuple(map(widened, args)), {name: widened(value) for name, value in kwargs.items()}
        call = Call(node, update, args, kwargs)
        self._busy = True
        try:
            if moment.is_padding:
                value = without_half_default(self._updater.on_scratch, call, forward)[0] if forward else None
                record: Update = call.detached()
            else:
                if isinstance(node, EpochMetric):
                    node.batch_positions = moment.sample_positions()
                value, record = without_half_default(self._updater.apply, call, forward, self._enter())
        except BadBatch as error:
            # The logged key is not known yet, and the other ranks must hear of it too.
            self.checks.refuse(str(error))
            return None
        except Exception as error:
            add_context(error, f"Metric {self.label!r}")
            raise
        finally:
            self._busy = False
        if moment.in_batch:
            if not self.batch:
                moment.fed_in_batch.append(self)
            self.batch.append(record)
            self.ended_with_forward = forward is not None
        return value

    def _enter(self) -> list[State]:
        """Note an update. Returns the shadow states that must get it too."""
        scopes = self._moment.scopes
        self.version += 1
        if scopes:
            self.updated_in.add(scopes[0][0])
        return self.scopes.enter(scopes)

    def _merge_state(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with self.passing_through():
            for shadow in self._enter():
                with self.unit.showing(shadow):
                    original(*args, **kwargs)
            original(*args, **kwargs)

    def _compute(self, node: Metric, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        moment, is_plain_call = self._moment, not (args or kwargs)
        if not self._busy:
            self.scopes.note_read(moment.scopes)
            if is_plain_call and moment.pooled_compute and (pooled := moment.pooled_compute(node, self)):
                return pooled[0]
            self.checks.raise_if_refused(self.label)
        own = vars(node)
        syncs_itself = own[compat.SYNCS_ON_COMPUTE] and node.distributed_available_fn()
        with self.passing_through():
            value = own[compat.RESULT_CACHE]
            if value is None and self._compute_kernel and is_plain_call and not syncs_itself:
                value = without_half_default(self._compute_kernel, node)
                own[compat.RESULT_CACHE] = value if node.compute_with_cache else None
            if value is None:
                compute = partial(without_half_default, original, *args, **kwargs)
                value = self._precision.compute(compute, keep_large=not moment.in_batch, syncs=syncs_itself)
                if own[compat.RESULT_CACHE] is not None:
                    own[compat.RESULT_CACHE] = value
        moment.origins[id(value)] = (value, node)
        return value

    def _reset(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._busy:
            return original(*args, **kwargs)
        self.version += 1
        with self.passing_through(), torch.inference_mode(False):
            self.scopes.before_reset(self._moment.scopes)
            return original(*args, **kwargs)
