"""Real offline loggers, each with a way to read back what it stored."""

import csv
import html
import io
import json
import os
import re
import struct
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL.Image
from lightning.pytorch import loggers

MEDIA = (".wav", ".gif", ".mp4", ".html", ".pdf")


@dataclass
class Stored:
    """Everything by key, then by step. A table is its header and rows, as text."""

    scalars: dict = field(default_factory=dict)
    tables: dict = field(default_factory=dict)
    pictures: dict = field(default_factory=dict)
    texts: dict = field(default_factory=dict)
    histograms: dict = field(default_factory=dict)
    charts: dict = field(default_factory=dict)
    media: dict = field(default_factory=dict)
    """The content of each sound, film or other file, as a list."""
    summary: dict = field(default_factory=dict)

    def add(self, kind, key, step, value):
        getattr(self, kind).setdefault(key, {})[step] = value

    def add_picture(self, key, step, content):
        key = re.sub(r"/\d+$", "", key)
        self.pictures.setdefault(key, {}).setdefault(step, []).append(np.asarray(PIL.Image.open(io.BytesIO(content))))

    def add_media(self, key, step, content):
        self.media.setdefault(re.sub(r"/\d+$", "", key), {}).setdefault(step, []).append(content)

    def add_file(self, path, content, kinds=(".csv", ".png", ".txt", *MEDIA)):
        path = Path(path)
        if (match := re.fullmatch(r"step_(\d+)(_\d+)?", path.stem)) and path.suffix in kinds:
            key, step = path.parent.as_posix(), int(match[1])
            if path.suffix == ".csv":
                rows = list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))
                self.add("tables", key, step, rows)
            elif path.suffix == ".png":
                self.add_picture(key, step, content)
            elif path.suffix in MEDIA:
                self.add_media(key, step, content)
            else:
                self.add("texts", key, step, content.decode())

    def add_folder(self, folder, **options):
        for path in sorted(Path(folder).rglob("*.*")):
            if path.is_file():
                self.add_file(path.relative_to(folder), path.read_bytes(), **options)
        return self


def read_csv(logger):
    stored = Stored().add_folder(Path(logger.log_dir, "artifacts"))
    for path in Path(logger.log_dir).glob("artifacts/best.json"):
        stored.summary = json.loads(path.read_text())
    for row in csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()):
        for key, value in row.items():
            if value:
                stored.add("scalars", key, int(row["step"]), float(value))
    return stored


def read_tensorboard(logger):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    stored = Stored().add_folder(Path(logger.log_dir, "artifacts"), kinds=(".csv", ".mp4", ".html", ".pdf"))
    events = EventAccumulator(
        logger.log_dir, size_guidance={"images": 0, "histograms": 0, "audio": 0, "tensors": 0}
    ).Reload()
    tags = events.Tags()
    for tag in tags["scalars"]:
        for event in events.Scalars(tag):
            stored.add("scalars", tag, event.step, event.value)
    for tag in tags["images"]:
        for event in events.Images(tag):
            is_film = event.encoded_image_string.startswith(b"GIF")
            (stored.add_media if is_film else stored.add_picture)(tag, event.step, event.encoded_image_string)
    for tag in tags["audio"]:
        for event in events.Audio(tag):
            stored.add_media(tag, event.step, event.encoded_audio_string)
    for tag in tags["histograms"]:
        for event in events.Histograms(tag):
            stored.add("histograms", tag, event.step, sum(event.histogram_value.bucket))
    for tag in tags["tensors"]:
        for event in events.Tensors(tag):
            markdown = event.tensor_proto.string_val[0].decode()
            stored.add("charts", tag.removesuffix("/text_summary"), event.step, markdown)
            stored.add(
                "texts", tag.removesuffix("/text_summary"), event.step, html.unescape(re.sub("</?p>", "", markdown))
            )
    if list(Path(logger.log_dir).glob("*.best")):
        (stored.summary,) = hparams_table(logger.log_dir)
    return stored


def hparams_table(folder):
    """What TensorBoard's own backend puts in its HParams table: each run's hyperparameters and metrics."""
    from tensorboard import context
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder))
    events.Reload()
    backend = backend_context.Context(
        base_plugin.TBContext(data_provider=data_provider.MultiplexerDataProvider(events, ""))
    )
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=10)
    groups = list_session_groups.Handler(context.RequestContext(), backend, "", request).run().session_groups
    return [
        {name: own.number_value for name, own in group.hparams.items()}
        | {m.name.tag: m.value for m in group.metric_values}
        for group in groups
    ]


def read_mlflow(logger):
    client, run = logger.experiment, logger.experiment.get_run(logger.run_id)
    folder = Path(run.info.artifact_uri.removeprefix("file://"))
    stored = Stored().add_folder(folder, kinds=(".csv", ".txt", *MEDIA))
    stored.summary = run.data.metrics
    for path in sorted(folder.glob("images/*.png")):
        key, step = re.match(r"(.*)[+%]step[+%](\d+)", path.name).groups()
        stored.add_picture(re.sub("[~#]", "/", key), int(step), path.read_bytes())
    for key in run.data.metrics:
        for point in client.get_metric_history(logger.run_id, key):
            stored.add("scalars", key, point.step, point.value)
    for path in folder.rglob("step_*.json"):
        stored.add(
            "charts", path.parent.relative_to(folder).as_posix(), int(path.stem[5:]), json.loads(path.read_text())
        )
    return stored


def wandb_records(path):
    """The log is LevelDB's: 32 KiB blocks of chunks, each a whole record or its first, middle or last piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, pieces = path.read_bytes(), []
    for start in range(0, len(data), 32768):
        block = io.BytesIO(data[start + 7 * (start == 0) : start + 32768])
        while len(header := block.read(7)) == 7:
            length, kind = struct.unpack("<4xHB", header)
            pieces.append(block.read(length))
            if kind in (1, 4):
                yield Record.FromString(b"".join(pieces))
                pieces = []


def read_wandb(logger):
    import wandb

    folder, stored = Path(logger.experiment.dir), Stored()
    logger.experiment.finish()
    wandb.teardown()
    for record in wandb_records(next(folder.parent.glob("*.wandb"))):
        row = {}
        stored.summary |= {item.key: json.loads(item.value_json) for item in record.summary.update}
        for item in record.history.item:
            key, *inner = item.nested_key or [item.key]
            row.setdefault(key, {})[".".join(inner)] = json.loads(item.value_json)
        step = row.get("trainer/global_step", {}).get("")
        for key, value in row.items():
            if value.get("_type") == "table-file":
                table = json.loads((folder / value["path"]).read_text())
                rows = [["" if cell is None else str(cell) for cell in cells] for cells in table["data"]]
                kind = "charts" if key.endswith("_table") else "tables"
                stored.add(kind, key.removesuffix("_table"), step, [table["columns"], *rows])
                if table["columns"] == ["text"]:
                    stored.add("texts", key, step, rows[0][0])
            elif value.get("_type") in ("image-file", "images/separated"):
                for name in value.get("filenames") or [value["path"]]:
                    stored.add_picture(key, step, (folder / name).read_bytes())
            elif value.get("_type") in ("audio-file", "video-file", "html-file"):
                stored.add_media(key, step, (folder / value["path"]).read_bytes())
            elif isinstance(value.get(""), str):
                stored.add_media(key, step, (folder / value[""]).read_bytes())
            elif value.get("_type") == "histogram":
                stored.add("histograms", key, step, sum(value["values"]))
            else:
                stored.add(*(("scalars", key, step, value[""]) if "" in value else ("charts", key, step, value)))
    return stored


def comet_logger():
    """Offline through COMET_START_ONLINE. Given `online=False`, Lightning switches the experiment off altogether."""
    assert os.environ["COMET_START_ONLINE"] == "0"
    quiet = dict.fromkeys(["log_env_details", "log_git_metadata", "log_git_patch", "log_code"], False)
    return loggers.CometLogger(offline_directory=str(Path.cwd() / "comet"), **quiet)


def read_comet(logger):
    logger.experiment.end()
    archive, stored = zipfile.ZipFile(max(Path("comet").glob("*.zip"), key=lambda path: path.stat().st_size)), Stored()
    for message in map(json.loads, archive.read("messages.json").splitlines()):
        payload = message["payload"]
        if metric := payload.get("metric"):
            stored.add("scalars", metric["metricName"], metric["step"], metric["metricValue"])
        elif message["type"] == "log_other":
            stored.summary[payload["key"]] = payload["value"]
        elif message["type"] == "file_upload" and "step" in (about := payload["additional_params"]):
            content, kind = archive.read(Path(payload["file_path"]).name), payload["upload_type"]
            name, step = about.get("fileName") or about.get("figName"), about["step"]
            if kind == "visualization" or about.get("type") == "image":
                stored.add_picture(name, step, content)
            elif kind in ("audio", "video"):
                stored.add_media(re.sub(r"\.(wav|gif|mp4)$", "", name), step, content)
            elif kind == "text-sample":
                stored.add("texts", payload["metadata"]["key"], step, content.decode())
            elif kind == "confusion-matrix":
                stored.add("charts", name.removesuffix(".json"), step, json.loads(content))
            else:
                stored.add_file(name, content)
    return stored


STORES = {
    "csv": (lambda: loggers.CSVLogger("csv"), read_csv),
    "tensorboard": (lambda: loggers.TensorBoardLogger("board"), read_tensorboard),
    "mlflow": (lambda: loggers.MLFlowLogger(tracking_uri=f"sqlite:///{Path.cwd()}/mlflow.db"), read_mlflow),
    "wandb": (lambda: loggers.WandbLogger(offline=True), read_wandb),
    "comet": (comet_logger, read_comet),
}
