"""Adds columns to TensorBoard's HParams table.

TensorBoard takes the table's columns from the first list of them that it reads, and Lightning has written one, with
only `hp_metric`, when training began. So the longer list goes into an event file whose name sorts before all others.
"""

import io
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import fsspec

from ..._compat import loggers
from .files import write_files

_FIRST_FILE = "events.out.tfevents.0000000000.best"
_EVENTS_TO_SEARCH = 1000  # hyperparameters are logged at the start


def list_in_hparams(logger: Any, tags: Sequence[str]) -> None:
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
    columns = dict.fromkeys([*(metric.name.tag for metric in listed), *tags])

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
