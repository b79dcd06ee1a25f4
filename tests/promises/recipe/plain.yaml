# A built-in model on rows that are shuffled in memory, thinned and held out.
output: plain
data:
  format: csv
  train: days
  valid: 0.2
  sample_negatives: 0.8
  slots:
    - {name: click, kind: label}
    - {name: views, kind: dense, transform: log1p}
    - {name: day, kind: dense, column: time, transform: weekday}
    - {name: city, kind: sparse}
model: {name: deepfm, embedding_dim: 2, hidden: [3]}
train:
  epochs: 2
  batch_size: 10
  workers: 2
  optimizer: {lr: 0.02}
  early_stopping: {patience: 9, metric: logloss}
eval: {every_steps: 7, group_by: city}
checkpoint: {every_steps: 7, keep: 1}
