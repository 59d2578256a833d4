seed_everything: 0
trainer:
  max_epochs: 2
  devices: 1
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: outputs
      name: cli
  callbacks:
    - class_path: lightning_compile_metrics.CompileMetricsCallback
      init_args:
        compile: [net]
        compile_kwargs:
          backend: aot_eager  # compiles in a moment; leave it out for inductor's speed
        compile_optimizer: true
        class_names: [zero, one, two, three, four, five, six, seven, eight, nine]
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: val_recall/eight
        mode: max
