"""A logger whose sink keeps the items that it is given."""

from support import Recorder, make_trainer, module, values

from lightning_compile_metrics.artifacts import Sink, register_sink


class Inbox(Recorder):
    def __init__(self):
        super().__init__()
        self.items = []


class InboxSink(Sink):
    def __init__(self, logger, default_root_dir, messages):  # users' sinks rely on these parameters
        super().__init__(logger, default_root_dir, messages)

    def send(self, item):
        self.logger.items.append(item)


register_sink(Inbox, InboxSink)


def sent(model, *data, plugin=None, **options):
    trainer = make_trainer(logger=Inbox(), plugin={"compile": False, **(plugin or {})}, **options)
    trainer.fit(model, *data)
    return trainer.logger.items


def logged(value, **plugin):
    """The scalars and the items of one value, logged as "x" at the end of an epoch."""
    trainer = make_trainer(logger=Inbox(), plugin={"compile": False, **plugin})
    trainer.fit(module(on_train_epoch_end=lambda self: self.log("x", value)), values(0))
    return {name: float(own) for name, own in trainer.callback_metrics.items()}, trainer.logger.items
