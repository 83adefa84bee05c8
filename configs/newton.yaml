# python -m torchhdr.lightning fit --config configs/newton.yaml --data.table TABLE --data.target COLUMN
seed_everything: 0
model:
  class_path: torchhdr.lightning.NewtonModel
data:
  val_fraction: 0.1
trainer:
  max_epochs: 1
