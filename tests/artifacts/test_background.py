"""Sinks that send from another thread, and remote file systems."""

import signal
import sys
import threading
import time
import traceback
from contextlib import nullcontext

import fsspec
import matplotlib.pyplot as plt
import pandas as pd
import PIL.Image
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from inbox import Inbox
from lightning.pytorch.loggers import CSVLogger
from support import Recorder, make_trainer, module, plugin_warnings, values

from lightning_compile_metrics import Image
from lightning_compile_metrics.artifacts import Sink, background, delivery, register_sink


class Remote(Recorder):
    def __init__(self, upload):
        super().__init__()
        self.upload = upload


class RemoteSink(Sink):
    background = True

    def send(self, item):
        self.logger.upload(item)


register_sink(Remote, RemoteSink)


@pytest.mark.parametrize("ending", [None, OSError, KeyboardInterrupt])
def test_training_goes_on_and_all_is_written_in_order_however_the_call_ends(ending, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *args: None)  # Lightning ignores Ctrl-C from then on
    last_step, written = threading.Event(), []

    def upload(item):
        did_not_block = last_step.wait(10)
        time.sleep(0.02)
        written.append((item.step, did_not_block))

    def step(self, batch, batch_idx):
        if batch_idx < 4:
            return self.log("note", "a")
        assert len(inbox.items) == 4, "other sinks stay on the training thread"
        last_step.set()
        if ending:
            raise ending

    inbox, threads = Inbox(), set(threading.enumerate())
    with pytest.raises((OSError, SystemExit)) if ending else nullcontext():
        make_trainer(logger=[Remote(upload), inbox]).fit(module(training_step=step), values(*range(5)))
    assert written == [(index, True) for index in range(4)] and set(threading.enumerate()) <= threads


def test_a_full_queue_holds_training_up_and_drops_nothing(monkeypatch):
    monkeypatch.setattr(background, "MAX_WAITING", 3)
    written, backlog = [], []

    def step(self, batch, batch_idx):
        backlog.append(batch_idx - len(written))
        self.log("picture", Image(torch.rand(10, 100)))

    logger = Remote(lambda item: time.sleep(0.02) or written.append(item.step))
    make_trainer(logger=logger).fit(module(training_step=step), values(*range(12)))
    assert written == list(range(12)) and max(backlog) <= 3


def test_a_failure_warns_once_on_the_training_thread_and_later_items_still_go():
    def upload(item):
        if item.key == "bad":
            raise (SystemExit if item.step else OSError)("refused")
        written.append(item.step)

    written, model = [], module(training_step=lambda self, *args: self.log_dict({"bad": "a", "good": "b"}))
    with pytest.warns(UserWarning) as caught:
        make_trainer(logger=Remote(upload)).fit(model, values(0, 0, 0))
    (warning,) = [own for own in caught if "refused" in str(own.message)]
    assert "'bad'" in str(warning.message) and warning.filename == __file__ and written == [0, 1, 2]


def test_a_figure_is_drawn_before_it_leaves_the_training_thread():
    items, model = [], module(training_step=lambda self, *args: self.log("figure", plt.figure(figsize=(1, 1))))
    make_trainer(logger=Remote(items.append)).fit(model, values(0))
    assert isinstance(items[0].artifact.data, PIL.Image.Image)


def test_a_remote_directory_is_written_from_another_thread_whatever_its_name(tmp_path, monkeypatch):
    def pipe_file(self, path, value, **options):
        threads.add(threading.current_thread())
        original(self, path, value[:1] if "fails" in path else value)
        if "fails" in path:
            raise OSError("connection lost")

    original, threads = MemoryFileSystem.pipe_file, set()
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_file)
    logger = CSVLogger(f"memory://{tmp_path.name}", name="layers=[64,*]")
    logged = {"top[5]": pd.DataFrame({"a": [1]}), "fails": "some text"}
    with plugin_warnings() as said:
        for _ in range(2):
            make_trainer(logger=logger).validate(module(validation_step=lambda s, *_: s.log_dict(logged)), values(0))
    remote = fsspec.filesystem("memory")
    stored = {
        path.partition("artifacts/")[2]: remote.cat_file(path) for path in remote.find(f"{logger.log_dir}/artifacts")
    }
    assert stored == dict.fromkeys(["top[5]/step_000000-v2.csv", "top[5]/step_000000.csv"], b"a\r\n1\r\n")
    assert threads and threading.current_thread() not in threads and len(said) == 2 and "'fails'" in said[0]


@pytest.mark.parametrize("moment", ["in a step", "twice", "on a full queue", "at the end"])
def test_ctrl_c_ends_a_run_whose_storage_hangs_and_names_what_is_lost(moment, monkeypatch):
    monkeypatch.setattr(delivery, "STALL_SECONDS", 60 if moment == "twice" else 0.05)
    monkeypatch.setattr(background, "MAX_WAITING", 1 if moment == "on a full queue" else 64)
    released, has_ended = threading.Event(), threading.Event()

    def step(self, batch, batch_idx):
        if batch_idx < 2:
            self.log("note", "a")
        elif moment != "at the end":
            raise KeyboardInterrupt

    def press_once_it_waits():
        """A real signal, once the training thread is blocked in the queue."""
        main = threading.main_thread().ident
        while not has_ended.wait(0.01):
            frames = [frame.f_code for frame, _ in traceback.walk_stack(sys._current_frames()[main])]
            if frames[0].co_name == "wait" and {code.co_name for code in frames} & {"finish", "wait_for_room"}:
                time.sleep(0.1)  # a signal that comes just before the lock is taken does not wake it
                return signal.pthread_kill(main, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    if moment != "in a step":
        threading.Thread(target=press_once_it_waits).start()
    try:
        with plugin_warnings() as said, pytest.raises(SystemExit):
            make_trainer(logger=Remote(lambda item: released.wait())).fit(module(training_step=step), values(0, 0, 0))
        assert all(thread.daemon for thread in threading.enumerate() if thread.name == "lightning-compile-metrics")
    finally:
        has_ended.set()
        released.set()
        signal.signal(signal.SIGINT, handler)
    assert len(said) == 1 and "'note at step 0', 'note at step 1'" in said[0] and "Remote" in said[0]
