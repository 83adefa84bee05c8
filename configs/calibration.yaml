# Train with --data.val_fraction 0.1, then calibrate on those rows:
# python -m torchhdr.lightning fit --config configs/calibration.yaml --model.weights CHECKPOINT --data.table TABLE --data.target COLUMN
seed_everything: 0
model:
  class_path: torchhdr.lightning.SMPCalibration
  init_args:
    module:
      class_path: torchhdr.lightning.TreeMLP
data:
  val_fraction: 0.1
trainer:
  max_epochs: 1
