"""Adds columns to TensorBoard's HParams table.

TensorBoard takes the table's columns from the first list of them that it reads, and Lightning has written one, with
only `hp_metric`, when training began. So the longer list goes into an event file whose name sorts before all others.
In a folder of runs, that list may come from any run. They all have `hp_metric`, so that gets the monitored value too.
"""

import io
import re
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import fsspec

from ..._compat import lightning, loggers
from .files import write_files

_FIRST_FILE = "events.out.tfevents.0000000000.best"
_MONITORED = re.compile(r"best/(.+)/\1")
_EVENTS_TO_SEARCH = 1000  # hyperparameters are logged at the start


def add_to_hparams(logger: Any, values: Mapping[str, float]) -> None:
    """List the best values, which the logger has had as scalars. The page opens with the first five columns."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.hparams import metadata
    from tensorboard.summary.writer.record_writer import RecordWriter
    from torch.utils.tensorboard.summary import hparams

    logger.experiment.flush()
    filesystem, folder = fsspec.core.url_to_fs(logger.log_dir)
    paths = sorted(path for path in filesystem.ls(folder, detail=False) if "tfevents" in path.rpartition("/")[2])
    earlier = next(
        (value for path in paths for value in _values(filesystem, path) if value.tag == metadata.EXPERIMENT_TAG), None
    )
    listed = metadata.parse_experiment_plugin_data(earlier.metadata.plugin_data.content).metric_infos if earlier else []
    prefix, monitored = lightning.logger_prefix(logger), list(filter(_MONITORED.fullmatch, values))
    columns = dict.fromkeys(prefix + name for name in monitored)
    columns |= dict.fromkeys([*(metric.name.tag for metric in listed), *(prefix + name for name in values)])
    is_the_users = any(name.endswith("/hp_metric") for name in values)
    if monitored and "hp_metric" in columns and not is_the_users:
        logger.experiment.add_scalar("hp_metric", values[monitored[0]], 0)
        logger.experiment.flush()
        loggers.keep_hp_metric(logger)

    stream = io.BytesIO()
    records = RecordWriter(stream)
    records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for summary in hparams(loggers.tensorboard_hparams(logger), columns):
        records.write(Event(wall_time=time.time(), summary=summary).SerializeToString())
    write_files(filesystem, folder, {_FIRST_FILE: stream.getvalue()})


def _values(filesystem: fsspec.AbstractFileSystem, path: str) -> Iterator[Any]:
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    url = path if "file" in filesystem.protocol else filesystem.unstrip_protocol(path)
    for event in islice(LegacyEventFileLoader(url).Load(), _EVENTS_TO_SEARCH):
        yield from event.summary.value
