# python -m torchhdr.lightning fit --config configs/sinkhorn.yaml --data.table TABLE
seed_everything: 0
model:
  class_path: torchhdr.lightning.SinkhornImputation
data:
  val_fraction: 0.1
trainer:
  max_steps: 300
