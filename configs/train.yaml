defaults:
  - _self_
  - data: digits
  - trainer: default
  - logger: tensorboard # or csv, [tensorboard,csv], none
  - callbacks: none
  - evaluate: none # or any of [probe,samples,disentanglement]
  - model: vae # after data, so that a model can choose its own built-in data set
  - experiment: null

seed: 0 # null: a different run each time. Splits follow data.split_seed instead.
ckpt_path: null # a run's last.ckpt, to resume it
report: true # false: no report.html, results/ or figures, which can take longer than a small fit

hydra:
  run:
    dir: ${unused_folder:outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}} # with -2, -3, ... if that is taken
  sweep:
    dir: ${unused_folder:multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}}
    subdir: ${job_folder:${hydra.job.num}} # its number, unless it has run before under another
  callbacks:
    folder:
      _target_: lvm_lightning.cli.folders.PrepareFolder
  job:
    name: train
  job_logging:
    loggers:
      matplotlib: {level: WARNING} # its first run would announce its cache of fonts
  help:
    template: |
      Fit a latent-variable model, for example:  lvm-train model=vae model.latent_dim=8 data=fashion_mnist

      Choose one of each group (group=option):

      $APP_CONFIG_GROUPS
      Change any value (key=value), or sweep with -m key=a,b:

      $CONFIG
