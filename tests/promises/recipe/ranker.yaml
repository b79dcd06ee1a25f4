# Updates of a model with a side table and a cross, which are published in each form of tables.
output: ranker
seed: 3
data:
  format: csv
  train: days
  join: [{path: items.csv, key: item}]
  slots:
    - {name: click, kind: label}
    - {name: views, kind: dense, transform: signed_log1p}
    - {name: city, kind: sparse}
    - {name: item, kind: sparse}
    - {name: shelf, kind: sparse}
    - {name: city_item, kind: sparse, cross: [city, item]}
    - {name: seen, kind: sparse, separator: "|", table: item, max_len: 2}
model: {name: "ranker.py:ranker", width: 6}
train: {batch_size: 16, workers: 1, optimizer: {lr: 0.02}, sparse_optimizer: {name: adagrad}}
tables: {init_range: 0.3, sweep_every_steps: 3, max_keys: 20}
follow: {idle_minutes: 0, gate: null}
