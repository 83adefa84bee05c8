# python -m torchhdr.lightning fit --config configs/debiased.yaml --data.table TABLE --data.target COLUMN
seed_everything: 0
model:
  class_path: torchhdr.lightning.DebiasedRegression
data:
  val_fraction: 0.1
trainer:
  max_steps: 500  # a small table is passed many times; for a long one, set max_epochs: 1 instead
