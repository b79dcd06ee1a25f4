# A queue in follow mode, with the transforms, the row optimizers, admission and eviction.
output: daily
seed: 7
data:
  format: csv
  train: days
  dataset: queue
  negative_rate: 0.5
  slots:
    - {name: request, kind: id}
    - {name: click, kind: label}
    - {name: size, kind: label, classes: 3}
    - {name: weight, kind: weight}
    - {name: price, kind: dense, transform: standardize}
    - {name: views, kind: dense, transform: log1p}
    - {name: band, kind: dense, column: price, transform: bucketize, quantiles: 3}
    - {name: hour, kind: dense, column: time, transform: hour_of_day}
    - {name: city, kind: sparse}
    - {name: item, kind: sparse}
    - {name: tags, kind: sparse, separator: "|", pool: mean}
    - {name: seen, kind: sparse, separator: "|", table: item, max_len: 2}
model: {name: "net.py:net"}
train:
  batch_size: 16
  workers: 1
  optimizer: {name: adamw, lr: 0.02, clip_norm: 5}
  schedule: {warmup_steps: 2, decay: cosine, decay_steps: 30}
tables:
  init_range: 0.3
  sweep_every_steps: 2
  decay: 0.9
  by_name:
    e/item: {admit_after: 2, max_keys: 12, optimizer: {name: adam}}
    e/tags: {optimizer: {name: adagrad}}
    e/band: {optimizer: {name: sgd}}
    w: {max_unseen_steps: 2, optimizer: {name: ftrl}}
checkpoint: {every_steps: 7, keep: 1}
follow: {idle_minutes: 0, gate: null}
