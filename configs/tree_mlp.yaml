# python -m torchhdr.lightning fit --config configs/tree_mlp.yaml --data.table TABLE --data.target COLUMN
seed_everything: 0
model:
  class_path: torchhdr.lightning.TreeMLP
trainer:
  max_epochs: 100
