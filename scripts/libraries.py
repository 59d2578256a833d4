"""Fit, predict, save and load with other libraries' own classes: plainly, with the callback, and with the variable.

Each run has a process and a folder of its own. Its values must be those of the plain run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

VARIABLE = "LIGHTNING_COMPILE_METRICS"
TOLERANCE = 1e-3  # compiled code rounds differently, and training adds that up
TRAINER = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def chemprop(callbacks: list) -> dict:
    import lightning as L
    from chemprop import data, models, nn

    L.seed_everything(0)
    smiles = ["C" * length + group for length in range(1, 9) for group in ("O", "N", "Cl", "C(=O)O", "c1ccccc1", "C#N")]
    points = [data.MoleculeDatapoint.from_smi(text, np.array([len(text) / 8 + text.count("O")])) for text in smiles]
    train, held_out = (
        data.build_dataloader(data.MoleculeDataset(part), batch_size=10, shuffle=False)
        for part in (points[::2], points[1::2])
    )
    head, metrics = nn.RegressionFFN(input_dim=32, hidden_dim=32), [nn.RMSE(), nn.MAE(), nn.R2Score()]
    model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head, metrics=metrics)
    trainer = L.Trainer(max_epochs=4, callbacks=callbacks, **TRAINER)
    trainer.fit(model, train, held_out)
    found = after_fit(trainer)
    found["test"] = trainer.test(model, held_out, verbose=False)
    found["predictions"] = trainer.predict(model, held_out)
    models.save_model("model.pt", model)
    found["loaded from a file"] = trainer.predict(models.load_model("model.pt"), held_out)
    loaded = models.MPNN.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    found["loaded from a checkpoint"] = trainer.predict(loaded, held_out)
    return found


def pytorch_forecasting(callbacks: list) -> dict:
    import lightning as L
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet
    from pytorch_forecasting.data.examples import generate_ar_data

    L.seed_everything(0)
    frame = generate_ar_data(n_series=4, timesteps=40, seed=0)
    lengths = {"max_encoder_length": 12, "max_prediction_length": 4}
    past = TimeSeriesDataSet(
        frame[frame.time_idx < 36], "time_idx", "value", ["series"], time_varying_unknown_reals=["value"], **lengths
    )
    held_out = TimeSeriesDataSet.from_dataset(past, frame, predict=True).to_dataloader(train=False)
    model = TemporalFusionTransformer.from_dataset(past, hidden_size=8, dropout=0.0, learning_rate=1e-3)
    trainer = L.Trainer(max_epochs=3, callbacks=callbacks, **TRAINER)
    trainer.fit(model, past.to_dataloader(train=False, batch_size=16), held_out)
    found = after_fit(trainer)
    # `predict` builds a Trainer of its own, which only the variable reaches.
    found["predictions"] = model.predict(held_out, trainer_kwargs=dict(TRAINER))
    loaded = TemporalFusionTransformer.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, weights_only=False
    )
    found["loaded from a checkpoint"] = loaded.predict(held_out, trainer_kwargs=dict(TRAINER))
    return found


def darts(callbacks: list) -> dict:
    from darts.models import NBEATSModel
    from darts.utils.timeseries_generation import sine_timeseries
    from torchmetrics import MeanAbsoluteError

    past, held_out = sine_timeseries(length=160, value_frequency=0.07, dtype=np.float32).split_after(0.7)
    sizes = {"num_stacks": 2, "num_layers": 2, "layer_widths": 16, "n_epochs": 3, "batch_size": 16}
    options = {**TRAINER, "callbacks": callbacks}
    model = NBEATSModel(12, 4, **sizes, random_state=0, torch_metrics=MeanAbsoluteError(), pl_trainer_kwargs=options)
    model.fit(past, val_series=held_out)
    found = after_fit(model.trainer)
    found["predictions"] = model.predict(8).values()
    model.save("model.pt")
    # darts saves the callbacks that it is given, and by default loads only classes that it knows.
    found["loaded from a file"] = NBEATSModel.load("model.pt", trusted=bool(callbacks)).predict(8).values()
    model.save("clean.pt", clean=True)
    loaded = NBEATSModel.load("clean.pt", pl_trainer_kwargs=dict(TRAINER))
    found["loaded without its Trainer's arguments"] = loaded.predict(8, series=past).values()
    return found


LIBRARIES = {"chemprop": chemprop, "pytorch-forecasting": pytorch_forecasting, "darts": darts}


def after_fit(trainer) -> dict:
    reports = [callback.compile_report for callback in trainer.callbacks if hasattr(callback, "compile_report")]
    return {
        "graphs": [sum(target.graphs for target in report.values()) for report in reports],
        "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "weights": {name: value.clone() for name, value in trainer.lightning_module.state_dict().items()},
    }


def run_here(library: str, way: str, arguments: str) -> None:
    callbacks = []
    if way == "callback":
        from lightning_compile_metrics import CompileMetricsCallback

        callbacks.append(CompileMetricsCallback(**json.loads(arguments)))
    torch.save(LIBRARIES[library](callbacks), "found.pt")


def run_apart(library: str, way: str, arguments: str) -> dict:
    environment = {**os.environ, VARIABLE: arguments if way == "variable" else "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).resolve(), library, "--arguments", arguments, "--here", way]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise AssertionError(done.stderr[-3000:])
        for line in done.stderr.splitlines():
            if "CompileMetricsWarning" in line:
                print(f"  {line}")
        return torch.load(Path(folder, "found.pt"), weights_only=False)


def compare(library: str, arguments: str) -> bool:
    plain, is_same = run_apart(library, "plain", arguments), True
    assert not plain.pop("graphs") and plain["metrics"]
    for way in ("callback", "variable"):
        try:
            found = run_apart(library, way, arguments)
            graphs = found.pop("graphs")
            assert len(graphs) == 1, "The callback was not in the Trainer."
            assert graphs[0] or json.loads(arguments).get("compile") is not True, "No graph was compiled."
            torch.testing.assert_close(found, plain, atol=TOLERANCE, rtol=TOLERANCE)
        except AssertionError as error:
            print(f"{library} with the {way}: FAILED\n{error}", flush=True)
            is_same = False
        else:
            print(f"{library} with the {way}: as the plain run, with {graphs[0]} compiled graphs", flush=True)
    return is_same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="library", help=f"any of {', '.join(LIBRARIES)}; by default all")
    parser.add_argument("--arguments", default='{"compile": true}', help="the callback's, as a JSON object")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.names) - set(LIBRARIES):
        parser.error(f"unknown libraries: {', '.join(unknown)}")
    if given.here:
        run_here(given.names[0], given.here, given.arguments)
    else:
        same = [compare(library, given.arguments) for library in given.names or LIBRARIES]
        sys.exit(not all(same))
