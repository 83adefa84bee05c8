# The paper's dense recipe. For its random baseline, add --model.recipe random.
seed_everything: 0
model:
  class_path: torchhdr.lightning.TreeMLP
  init_args:
    recipe: dense
    patience: 10
trainer:
  max_epochs: 100
